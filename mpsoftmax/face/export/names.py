"""What InsightFace's tools expect exported files, and the nodes in them, to be called."""

import re

ONNX_SUFFIX = ".onnx"
ONNX_INPUT, ONNX_OUTPUT = "input", "embedding"
SYMBOL_SUFFIX = "-symbol.json"
MXNET_INPUT = "data"
MXNET_EMBEDDING = "fc1"

is_embedding_name = re.compile(r"emb|feat|fc1", re.IGNORECASE).search
