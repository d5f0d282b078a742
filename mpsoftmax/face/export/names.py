"""What InsightFace's tools expect exported files, and the nodes in them, to be called."""

ONNX_SUFFIX = ".onnx"
ONNX_INPUT, ONNX_OUTPUT = "input", "embedding"
SYMBOL_SUFFIX = "-symbol.json"
MXNET_INPUT = "data"
MXNET_EMBEDDING = "fc1"
