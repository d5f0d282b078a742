"""The trunk that a run starts from, and the framework that can train it."""

import tempfile
from dataclasses import replace
from pathlib import Path

from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.training.first_weights import trunk_source
from mpsoftmax.face.trunks.architectures import Kind
from mpsoftmax.face.trunks.frameworks import framework_of, initial_model
from mpsoftmax.face.trunks.model import Model
from mpsoftmax.face.trunks.model_options import ModelOptions
from mpsoftmax.face.trunks.store import load_model
from mpsoftmax.face.trunks.user_code import blaming
from mpsoftmax.face.trunks.vit import same_weights
from mpsoftmax.run import checkpoints
from mpsoftmax.run.devices import NAMES


def with_framework(config: FaceConfig) -> FaceConfig:
    """A trunk or a head that only one framework can build decides `framework: auto`."""
    spec = config.trunk_spec() if config.init is None else first_model(config).spec
    needed = None if spec.kind is Kind.SYMBOL and config.init else framework_of(spec)
    if needed is not None and config.framework not in ("auto", needed):
        raise ValueError(
            f"the trunk {spec.name} is for {NAMES[needed]}, but framework is {config.framework}: "
            f"pass --framework {needed}"
        )
    framework = needed or config.framework
    if config.weight_dtype != "float32":
        if framework == "gluon":
            reason = f"the trunk {spec.name} is for MXNet" if needed else "framework is gluon"
            raise ValueError(f"weight_dtype {config.weight_dtype} is for PyTorch, but {reason}")
        framework = "torch"
    return replace(config, framework=framework)


def first_model(config: FaceConfig) -> Model:
    """A trained trunk brings its own architecture and sizes."""
    spec, options = config.trunk_spec(), config.init_options()
    if (source := trunk_source(config)) is None:
        return _graph_of_run(config) if spec.has_graph else initial_model(spec, config.seed)
    own = spec if spec.kind is Kind.USER_CODE else None
    model = load_model(source, own, options)
    if same_weights(model.spec.name, spec.name):  # The config still says how a ViT trains.
        return replace(model, spec=replace(model.spec, name=spec.name))
    return model


def for_framework(model: Model, framework: str) -> Model:
    """PyTorch trains an MXNet model by way of ONNX."""
    if model.spec.kind is not Kind.SYMBOL or framework != "torch":
        return model
    from mpsoftmax.face.export.to_onnx import write_onnx
    from mpsoftmax.face.trunks.onnx_trunk import from_onnx

    with tempfile.TemporaryDirectory() as folder, blaming("PyTorch cannot train this MXNet model"):
        write_onnx(model, file := Path(folder, "model.onnx"))
        return replace(from_onnx(file, ModelOptions()), note=model.note)


def trunk_origin(config: FaceConfig, model: Model) -> tuple[str, ...]:
    """Lines for the log. Of a run, they show whether the best model or the last was taken."""
    if config.init is None:
        return ()
    return (f"Trunk from {trunk_source(config)}.", *filter(None, [model.note]))


def _graph_of_run(config: FaceConfig) -> Model:
    """A resumed run no longer needs the file that it began with: its checkpoints have the graph."""
    failure = ValueError(f"the trunk {config.trunk} needs its graph: pass its file as --init")
    for checkpoint in checkpoints.stored(Path(config.output)) if config.output else ():
        try:
            return load_model(checkpoint)
        except ValueError as error:  # Another checkpoint may be whole.
            failure = error
    raise failure
