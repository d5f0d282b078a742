"""Converts a trunk to ONNX with its framework's own exporter, and checks the result."""

import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import onnx
from onnx import helper

from mpsoftmax.face.export.names import MXNET_INPUT, ONNX_INPUT, ONNX_OUTPUT
from mpsoftmax.face.trunks.frameworks import framework_of
from mpsoftmax.face.trunks.layers import PIXEL_MIDPOINT
from mpsoftmax.face.trunks.model import Embed, Model
from mpsoftmax.face.trunks.user_code import blaming

_MXNET_OPSET, _MXNET_IR_VERSION = 13, 7  # The newest that MXNet's exporter was written for.
_TOLERANCE = 1e-3  # Of the largest element. A wrong operator is off by far more.


def traced_onnx(model: Model) -> onnx.ModelProto:
    convert = _from_torch if framework_of(model.spec) == "torch" else _from_gluon
    proto, embed = convert(model)
    for node in proto.graph.node:
        # The insightface package takes nodes named Sub* and Mul* to ask for raw pixels.
        node.name = f"trunk/{node.name}" if node.name else ""
    _check(proto, embed, model)
    return proto


def _from_torch(model: Model) -> tuple[onnx.ModelProto, Embed]:
    import onnxscript  # noqa: F401  The exporter needs it. A missing one is not the trunk's fault.
    import torch

    from mpsoftmax.face.trunks.torch import ModuleTrunk

    trunk = ModuleTrunk(model).eval()
    with blaming(f"PyTorch cannot export the trunk {model.spec.name}"), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # About PyTorch's own insides.
        program: Any = torch.onnx.export(
            trunk.network,
            (torch.zeros(2, 3, *model.spec.image_size),),
            input_names=[ONNX_INPUT],
            output_names=[ONNX_OUTPUT],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # Stack traces, with the paths of this machine.
    return proto, trunk.embed


def _from_gluon(model: Model) -> tuple[onnx.ModelProto, Embed]:
    from mpsoftmax.face.trunks.gluon_graph import GraphTrunk
    from mpsoftmax.face.trunks.symbol_repairs import unused_scales
    from mpsoftmax.gluon.compat import mx

    trunk = GraphTrunk(model, [mx.cpu()], for_export=True)
    pixels = mx.sym.var(ONNX_INPUT) * PIXEL_MIDPOINT + PIXEL_MIDPOINT
    symbol = mx.sym.identity(trunk.symbol(**{MXNET_INPUT: pixels}), name=ONNX_OUTPUT)
    weights = {name: parameter.data() for name, parameter in trunk.params.items()}
    for name in unused_scales(symbol):  # The exporter overlooks `fix_gamma`.
        weights[name] = weights[name].ones_like()
    shape = (3, *model.spec.image_size)
    with blaming(f"MXNet cannot export the trunk {model.spec.name}"), _older_onnx() as file:
        mx.onnx.export_model(
            symbol,
            weights,
            [(2, *shape)],
            onnx_file_path=file,
            dynamic=True,
            dynamic_input_shapes=[("batch", *shape)],
        )
        graph = onnx.load(file).graph
    _shape_slopes(graph, symbol, shape)
    # The exporter also lists the weights as inputs, and leaves the embedding's width open.
    (source,) = (value for value in graph.input if value.name == ONNX_INPUT)
    sizes: list[str | int] = ["batch", model.spec.embedding_size]
    output = helper.make_tensor_value_info(ONNX_OUTPUT, onnx.TensorProto.FLOAT, sizes)
    graph = helper.make_graph(graph.node, model.spec.name, [source], [output], graph.initializer)
    opsets = [helper.make_opsetid("", _MXNET_OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_MXNET_IR_VERSION), trunk.embed


def _shape_slopes(graph: Any, symbol: Any, image: tuple[int, ...]) -> None:
    """MXNet's PReLU has a slope for each channel, where ONNX's would broadcast along the width."""
    inner = symbol.get_internals()
    shapes = dict(zip(inner.list_outputs(), inner.infer_shape(**{ONNX_INPUT: (2, *image)})[1]))
    weights = {weight.name: weight for weight in graph.initializer}
    for node in graph.node:
        if node.op_type == "PRelu":
            dims = weights[node.input[1]].dims
            dims[:] = [dims[0]] + [1] * (len(shapes[f"{node.name}_output"]) - 2)


@contextmanager
def _older_onnx() -> Iterator[str]:
    """Shows MXNet's exporter the onnx package that it knows, and gives it a file to write.

    It reads two tables that onnx has since removed, and it assumes onnx's newest operators.
    """
    dtypes = map(np.dtype, ("float32", "float64", "int8", "uint8", "int32", "int64", "bool"))
    codes = {dtype: helper.np_dtype_to_tensor_dtype(dtype) for dtype in dtypes}
    tables = SimpleNamespace(
        NP_TYPE_TO_TENSOR_TYPE=codes,
        TENSOR_TYPE_TO_NP_TYPE={code: dtype for dtype, code in codes.items()},
    )
    with (
        mock.patch.object(onnx, "mapping", tables, create=True),
        mock.patch.object(onnx.defs, "onnx_opset_version", return_value=_MXNET_OPSET),
        tempfile.TemporaryDirectory() as folder,
    ):
        yield os.path.join(folder, "trunk.onnx")


def _check(proto: onnx.ModelProto, embed: Embed, model: Model) -> None:
    """On another batch size than the traced one, since exporters can get a network wrong."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    pixels = np.random.default_rng(0).integers(0, 256, (3, 3, *model.spec.image_size), np.uint8)
    expected, scaled = embed(pixels), (pixels / PIXEL_MIDPOINT - 1).astype(np.float32)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    with blaming(f"the ONNX form of the trunk {model.spec.name} does not run"):
        session = onnxruntime.InferenceSession(
            proto.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        (embeddings,) = session.run(None, {ONNX_INPUT: scaled})
        error = np.abs(embeddings - expected).max() / np.abs(expected).max()
    if not error <= _TOLERANCE:
        raise ValueError(
            f"the ONNX form of the trunk {model.spec.name} gives other embeddings than the trunk "
            f"(off by {error:.2g} of their largest element), so it was not written"
        )
