"""The stored model: a folder with one safetensors file, which either framework reads."""

import json
import zlib
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from mpsoftmax.convert.torch_files import TORCH_SUFFIXES
from mpsoftmax.face.export.names import ONNX_SUFFIX, SYMBOL_SUFFIX
from mpsoftmax.face.trunks.arcface_torch import read_state_dict
from mpsoftmax.face.trunks.architectures import Kind, TrunkSpec
from mpsoftmax.face.trunks.model import Model
from mpsoftmax.face.trunks.model_options import ModelOptions
from mpsoftmax.face.trunks.symbol_file import checked_graph, checkpoint_files
from mpsoftmax.face.trunks.user_code import blaming
from mpsoftmax.run.files import replacing
from mpsoftmax.run.folder import BEST, LAST, TRUNK

FORMAT, FORMAT_VERSION = "mpsoftmax-trunk", "1"
MXNET_SUFFIXES = (SYMBOL_SUFFIX, ".params")


def save_model(model: Model, folder: str | Path) -> None:
    """Writes `model` into `folder`. An interrupted save leaves the previous model whole."""
    metadata = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "trunk": json.dumps(asdict(model.spec)),
        "crc32": _checksum(model.weights, model.graph),
    }
    if not model.flip:
        metadata["flip"] = "false"
    if model.graph is not None:
        metadata["graph"] = model.graph
    weights = {name: np.asarray(weight, order="C") for name, weight in model.weights.items()}
    with replacing(Path(folder, TRUNK)) as partial:
        partial.write_bytes(safetensors.numpy.save(weights, metadata))


def load_model(
    path: str | Path, trunk: str | TrunkSpec | None = None, options: ModelOptions | None = None
) -> Model:
    """Reads a model folder, a run folder (its best model, else its last) or a checkpoint.

    `trunk` is the user's `package.module:function` that the weights are for. It must come from the
    command line: the name in a stored model is never imported. A `TrunkSpec` also gives the sizes
    that a PyTorch checkpoint does not record. Whatever `options` say that the file takes, the
    result takes RGB pixels from 0 to 255.
    """
    options = options or ModelOptions()
    model = _load(Path(path), TrunkSpec(trunk) if isinstance(trunk, str) else trunk, options)
    if options.flip is not None:
        model = replace(model, flip=options.flip)
    return _with_reversed_channels(model) if options.channel_order == "bgr" else model


def _load(path: Path, own: TrunkSpec | None, options: ModelOptions) -> Model:
    if own is not None and own.kind is not Kind.USER_CODE:
        raise ValueError(f"--trunk {own.name} is not needed: a model tells its built-in trunk")
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    file = find_stored_model(path) or _find_checkpoint(path)
    if own is not None and file.name.endswith((*MXNET_SUFFIXES, ONNX_SUFFIX)):
        raise ValueError(f"{file} is read with its own graph, so it takes no --trunk")
    if file.suffix.lower() == ONNX_SUFFIX:
        from mpsoftmax.face.trunks.onnx_trunk import from_onnx

        with blaming(f"cannot use the model {file}"):
            return from_onnx(file, options)
    if file.name.endswith(MXNET_SUFFIXES):
        from mpsoftmax.face.trunks.mxnet_checkpoint import read_checkpoint

        with blaming(f"cannot use the model {file}"):
            return read_checkpoint(file, options)
    options.check_not_for_a_graph(path)
    try:
        model = _read(file) if file.suffix == ".safetensors" else None
    except (SafetensorError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"cannot load {file}: {error}") from error
    if model is None:
        return read_state_dict(file, own)
    if own is not None:
        return Model(replace(model.spec, name=own.name), model.weights, flip=model.flip)
    if model.spec.kind is Kind.USER_CODE:
        raise ValueError(
            f"the trunk of {path} is built by {model.spec.name}, and no file may make mpsoftmax "
            f"import code: if you trust that code, pass --trunk {model.spec.name}"
        )
    return model


def model_files(path: Path) -> tuple[Path, ...]:
    """What `load_model` reads, for a `path` that it accepts."""
    file = find_stored_model(path) or _find_checkpoint(path)
    return checkpoint_files(file) if file.name.endswith(MXNET_SUFFIXES) else (file,)


def find_stored_model(path: Path) -> Path | None:
    """The weights file that `path` stands for, if there is one."""
    if path.is_file():
        return path if path.suffix == ".safetensors" else None
    files = (path / folder / TRUNK for folder in (".", BEST, LAST))
    return next((file for file in files if file.is_file()), None)


def _find_checkpoint(path: Path) -> Path:
    suffixes = (*TORCH_SUFFIXES, *MXNET_SUFFIXES, ONNX_SUFFIX)
    if path.is_file() and path.name.lower().endswith(suffixes):
        return path
    files = [*path.glob("model.pt"), *path.glob("backbone.pth"), *path.glob(f"*{SYMBOL_SUFFIX}")]
    files = files or sorted(path.glob(f"*{ONNX_SUFFIX}"))
    if len(files) == 1:
        return files[0]
    if files:
        raise ValueError(f"{path} holds both {files[0].name} and {files[1].name}: name one")
    raise ValueError(
        f"{path} is not a model folder, a run folder with a model, or a checkpoint "
        f"(*{', *'.join(suffixes)})"
    )


def _with_reversed_channels(model: Model) -> Model:
    if model.spec.kind is Kind.USER_CODE:
        raise ValueError(
            f"--channel-order bgr cannot be built into the trunk {model.spec.name}: "
            "let its own code reverse the channels"
        )
    if model.spec.kind is Kind.SYMBOL:
        from mpsoftmax.face.trunks.mxnet_checkpoint import with_reversed_channels

        return with_reversed_channels(model)
    if model.spec.kind is Kind.ONNX:
        from mpsoftmax.face.trunks import onnx_import

        return replace(model, graph=onnx_import.with_reversed_channels(model.graph or ""))
    first = next(name for name, shape in model.spec.shapes().items() if len(shape) == 4)
    return replace(model, weights=model.weights | {first: model.weights[first][:, ::-1].copy()})


def _read(file: Path) -> Model | None:
    """None for a file that another program saved."""
    with safe_open(file, framework="numpy") as stored:
        metadata = stored.metadata() or {}
    if metadata.get("format") != FORMAT:
        return None
    if metadata["format_version"] != FORMAT_VERSION:
        raise ValueError(f"format version {metadata['format_version']!r} needs a newer mpsoftmax")
    weights, graph = safetensors.numpy.load_file(file), metadata.get("graph")
    if _checksum(weights, graph) != metadata["crc32"]:
        raise ValueError("it is damaged (the weights do not match their checksum)")
    spec = TrunkSpec(**json.loads(metadata["trunk"]))
    if graph is not None and spec.kind is Kind.SYMBOL:
        graph = json.dumps(checked_graph(json.loads(graph)))  # It may not run code either.
    return Model(spec, weights, graph, flip=metadata.get("flip") != "false")


def _checksum(weights: dict[str, np.ndarray], graph: str | None) -> str:
    crc = zlib.crc32((graph or "").encode())
    for name in sorted(weights):
        crc = zlib.crc32(weights[name].tobytes(), crc)
    return f"{crc:08x}"
