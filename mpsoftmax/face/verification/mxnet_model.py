"""Runs the embedding part of an MXNet `*-symbol.json` and `*.params` checkpoint."""

import json
import warnings
from pathlib import Path

from mpsoftmax.face.export.names import MXNET_INPUT
from mpsoftmax.face.trunks.gluon_inference import frozen_embed
from mpsoftmax.face.trunks.symbol_file import checkpoint_files, embedding_graph, stated_image_size
from mpsoftmax.gluon.compat import mx


class MxnetModel:
    def __init__(self, path: Path) -> None:
        """`path` is the symbol file, which takes its latest epoch, or one epoch's parameters."""
        symbol_file, parameter_file = checkpoint_files(path)
        graph = embedding_graph(json.loads(symbol_file.read_bytes()))
        symbol = mx.sym.load_json(json.dumps(graph))
        self.image_size = stated_image_size(graph)
        ctx = mx.gpu() if mx.context.num_gpus() else mx.cpu()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Cannot decide type")  # The saved types are used.
            # Module's MKLDNN pass crashes on InsightFace's MobileFaceNet; SymbolBlock skips it.
            block = mx.gluon.SymbolBlock(symbol, mx.sym.var(MXNET_INPUT))
        block.collect_params().load(
            str(parameter_file.absolute()),
            ctx,
            ignore_extra=True,
            cast_dtype=True,
            dtype_source="saved",
        )
        self.embed = frozen_embed(block, self.image_size, ctx)
