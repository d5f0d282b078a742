"""Writes a trunk as an MXNet checkpoint, laid out like InsightFace's."""

from pathlib import Path

from mpsoftmax.face.export.classifier import Classifier
from mpsoftmax.face.export.names import FLIP, MXNET_EMBEDDING, MXNET_INPUT
from mpsoftmax.face.trunks.gluon import build_trunk
from mpsoftmax.face.trunks.model import Model
from mpsoftmax.gluon.compat import mx
from mpsoftmax.run.files import replacing_all


def write_mxnet(
    model: Model, symbol_file: Path, parameter_file: Path, head: Classifier | None = None
) -> None:
    """The graph takes raw pixels. Its input records the image size; 0 is any batch size."""
    trunk = build_trunk(model, [mx.cpu()], for_export=True)
    marks = {} if model.flip else {FLIP: "false"}
    data = mx.sym.var(MXNET_INPUT, marks, shape=(0, 3, *model.spec.image_size))
    symbol = trunk(data)
    if symbol.name != MXNET_EMBEDDING:
        symbol = mx.sym.identity(symbol, name=MXNET_EMBEDDING)
    statistics = set(symbol.list_auxiliary_states())
    arrays = {
        f"{'aux' if name in statistics else 'arg'}:{name}": parameter.data()
        for name, parameter in trunk.collect_params().items()
    }
    if head:
        symbol = head.add_to_mxnet(symbol, arrays)
    with replacing_all(symbol_file.parent, symbol_file.name, old=()) as draft:
        (draft / symbol_file.name).write_text(symbol.tojson())
        try:
            mx.nd.save(str(draft.absolute() / parameter_file.name), arrays)
        except mx.MXNetError as error:
            raise OSError(f"cannot write {parameter_file}") from error
