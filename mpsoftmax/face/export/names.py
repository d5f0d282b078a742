"""What InsightFace's tools expect exported files, and the nodes in them, to be called."""

import re

ONNX_SUFFIX = ".onnx"
ONNX_INPUT, ONNX_OUTPUT = "input", "embedding"
SYMBOL_SUFFIX = "-symbol.json"
MXNET_INPUT = "data"
MXNET_EMBEDDING = "fc1"
# Ours, in ONNX's metadata and on MXNet's input: "false" if mirror images are not to be added.
FLIP = "__flip__"
# A classifier's outputs, and its classes' names as JSON: in ONNX's metadata, or on MXNet's logits.
LOGITS, LABEL, CLASSES = "logits", "label", "__classes__"

is_embedding_name = re.compile(r"emb|feat|fc1", re.IGNORECASE).search
