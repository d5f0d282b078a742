"""Puts a run's head and its people's names behind the exported trunk."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mpsoftmax.convert.labels import names_of
from mpsoftmax.core.checkpoint import Checkpoint
from mpsoftmax.face.export.names import CLASSES, LABEL, LOGITS, ONNX_OUTPUT
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.trunks.store import find_stored_model
from mpsoftmax.face.verification.batches import normalised
from mpsoftmax.run import folder, settings


@dataclass(frozen=True, eq=False)
class Classifier:
    """A class's logit is the largest product of the embedding with one of its rows."""

    rows: np.ndarray  # (classes, sub-centres, width). With a margin, their length is its scale.
    unit_embeddings: bool
    names: list[str]

    def add_to_onnx(self, proto: Any) -> None:
        from onnx import TensorProto, helper, numpy_helper

        graph, (classes, centres, width) = proto.graph, self.rows.shape
        arrays = {
            "rows": np.ascontiguousarray(self.rows.reshape(-1, width).T),
            "names": np.array([name.encode(errors="backslashreplace") for name in self.names], "O"),
        }

        def add(op: str, inputs: list[str], output: str = "", **attributes: Any) -> str:
            name = f"head/{len(graph.node)}"
            graph.node.append(helper.make_node(op, inputs, [output or name], name, **attributes))
            return output or name

        x = add("LpNormalization", [ONNX_OUTPUT], axis=1) if self.unit_embeddings else ONNX_OUTPUT
        x = add("MatMul", [x, "head/rows"])
        if centres > 1:  # Pooling is the one maximum whose form all opsets share.
            arrays |= {"line": np.array([0, 1, -1])}
            line = add("Reshape", [x, "head/line"])
            x = add("MaxPool", [line], kernel_shape=[centres], strides=[centres])
        add("Flatten", [x], LOGITS)
        add("Gather", ["head/names", add("ArgMax", [LOGITS], axis=1, keepdims=0)], LABEL)
        graph.initializer.extend(numpy_helper.from_array(a, f"head/{n}") for n, a in arrays.items())
        graph.output.insert(0, helper.make_tensor_value_info(LABEL, TensorProto.STRING, ["batch"]))
        shape: list[str | int] = ["batch", classes]
        graph.output.insert(0, helper.make_tensor_value_info(LOGITS, TensorProto.FLOAT, shape))
        proto.metadata_props.add(key=CLASSES, value=json.dumps(self.names))

    def add_to_mxnet(self, embedding: Any, arrays: dict[str, Any]) -> Any:
        """Returns the logits' symbol, and adds its weight to `arrays`."""
        from mpsoftmax.gluon.compat import mx

        classes, centres, width = self.rows.shape
        if self.rows.size >= 2**31:
            raise ValueError(f"an MXNet array holds under 2^31 numbers, not {self.rows.size:,}")
        arrays["arg:head_rows"] = mx.nd.array(self.rows.reshape(-1, width))
        with mx.name.Prefix("head_"):
            x = mx.sym.L2Normalization(embedding) if self.unit_embeddings else embedding
            rows = mx.sym.var("head_rows")
            x = mx.sym.FullyConnected(x, rows, num_hidden=classes * centres, no_bias=True)
            x = x.reshape((0, classes, centres))
        return mx.sym.max(x, axis=2, name=LOGITS, attr={CLASSES: json.dumps(self.names)})


def read_classifier(path: Path) -> Classifier:
    """The head beside the trunk that `path` stands for."""
    model = (find_stored_model(path) or path).absolute().parent
    head, file = model / folder.HEAD, model.parent / folder.CONFIG
    if not (head / "head.json").is_file() or (model / folder.UNTRAINED_HEAD).exists():
        raise ValueError(
            f"--classifier needs a trained head beside the trunk of {path}, as a run's last/ has"
        )
    if not file.is_file():
        raise ValueError(f"--classifier needs the run's {file}, which says how the head scores")
    margin = settings.load(FaceConfig, file, argparse.Namespace()).make_margin()
    weight = Checkpoint(head, "head").whole("weight")
    names = names_of(head, len(weight))
    if names is None or not np.isfinite(weight).all():
        raise ValueError(f"{head} lacks its {folder.LABEL_MAP}, or has values that are not finite")
    rows = weight.reshape(len(weight), -1, weight.shape[-1])
    if margin is not None:
        rows = normalised(rows) * np.float32(margin.scale)
    return Classifier(rows, margin is not None, names.people)
