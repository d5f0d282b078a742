"""Small ONNX models from text. The input is `x`."""

import onnx
import onnx.parser

MEANS = "y = ReduceMean<axes=[2, 3], keepdims=0>"


def write_graph(path, body, x="float[N, 3, 8, 8]", outputs="float[] y", functions="", **options):
    header = '<ir_version: 8, opset_import: ["": 13, "local": 1]>'
    model = onnx.parser.parse_model(
        f"{header} model ({x} x) => ({outputs}) {{ {body} }} {functions}"
    )
    onnx.save(model, path, **options)
    return path


def constant(name, *values, kind="float", shape=None):
    text = ", ".join(map(str, values))
    return f"{name} = Constant<value = {kind}[{shape or len(values)}] {{{text}}}>() "


def write_flat_model(path, side=8):
    """The embedding is the image's left half, from -1 to 1, so it shows a mirror image too."""
    bounds = [constant(x, n, kind="int64") for x, n in [("a", 0), ("b", side // 2), ("c", 3)]]
    body = "".join(bounds) + "half = Slice(x, a, b, c) y = Flatten(half)"
    return write_graph(path, body, f"float[N, 3, {side}, {side}]")


def flat_embedding(image, flip=True):
    """What the protocols make of (side, side, 3) pixels with that model."""
    pixels, half = image.transpose(2, 0, 1) / 127.5 - 1, len(image) // 2
    return (pixels + flip * pixels[..., ::-1])[..., :half].ravel()
