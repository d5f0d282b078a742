"""ONNX models as other tools export them. Each one's embedding is its input's channel means."""

import numpy as np
import onnx
import pytest

from mpsoftmax.cli import main
from mpsoftmax.face.verification.models import ModelOptions, open_model
from mpsoftmax.face.verification.onnx_model import onnxruntime  # With its telemetry off.
from tests.face.trunks.samples import relative_error
from tests.face.verification.graphs import MEANS, constant, write_graph

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 3, 8, 8), dtype=np.uint8)
RAW = PIXELS.mean(axis=(2, 3))
CENTRED = RAW / 127.5 - 1
MIDDLE = constant("middle", 127.5)
IMAGENET = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def assert_embeds(path, expected, **options):
    embed, image_size, _ = open_model(path, ModelOptions(**options))
    assert image_size == (8, 8)
    assert relative_error(embed(PIXELS), expected) < 1e-4


def by_channel(name, values):
    return constant(name, *values, shape="3, 1, 1")


@pytest.mark.parametrize(
    ("scaling", "expected"),
    [
        (MIDDLE + "a = Sub(x, middle) z = Div(a, middle)", CENTRED),
        (MIDDLE + constant("c", -1.0) + "a = Div(x, middle) z = Add(c, a)", CENTRED),
        (constant("c", 255.0) + "a = Cast<to=1>(x) s = Shape(a) z = Div(a, c)", RAW / 255),
        (by_channel("c", [104.0, 117.0, 123.0]) + "z = Sub(x, c)", RAW - [104, 117, 123]),
        (
            by_channel("m", IMAGENET[0])
            + by_channel("s", IMAGENET[1])
            + "a = Sub(x, m) z = Div(a, s)",
            (RAW / 255 - IMAGENET[0]) / IMAGENET[1],
        ),
        (
            "".join(constant(x, *[v] * 3) for x, v in zip("gbmv", [1.0, 0.0, 120.0, 3600.0]))
            + "z = BatchNormalization(x, g, b, m, v)",
            (RAW - 120) / 60,
        ),
        (
            MIDDLE + "r, g, b = Split<axis=1>(x) a = Concat<axis=1>(b, g, r) z = Div(a, middle)",
            RAW[:, ::-1] / 127.5,
        ),
        ("z = Identity(x)", CENTRED),
        (
            MIDDLE
            + "a = LeakyRelu<alpha=1.0>(x) [Sub_1] b = Sub(a, middle) [Mul_2] z = Mul(b, middle)",
            (CENTRED - 127.5) * 127.5,
        ),
    ],
    ids=["div", "add", "255", "caffe", "imagenet", "norm", "swap", "none", "after a layer"],
)
def test_scaling_is_judged_by_the_first_operators(tmp_path, scaling, expected):
    assert_embeds(write_graph(tmp_path / "a.onnx", f"{scaling} {MEANS}(z)"), expected)


@pytest.mark.parametrize(("low", "high"), [(0, 255), (0, 1), (-1, 1), (-127.5, 127.5)])
def test_the_first_batchnorm_shows_what_the_operators_do_not(tmp_path, low, high):
    weight = np.random.default_rng(0).normal(size=(6, 3))
    scaled = PIXELS / 255 * (high - low) + low
    maps = np.einsum("oc,nchw->onhw", weight, scaled)
    mean, variance = maps.mean((1, 2, 3)), maps.var((1, 2, 3))
    values = {"g": [1.0] * 6, "b": [0.0] * 6, "m": mean, "v": variance}
    body = constant("w", *weight.ravel(), shape="6, 3, 1, 1")
    body += "".join(constant(name, *numbers) for name, numbers in values.items())
    body += f"a = Conv(x, w) z = BatchNormalization(a, g, b, m, v) {MEANS}(z)"
    expected = (maps.mean((2, 3)).T - mean) / np.sqrt(variance + 1e-5)
    assert_embeds(write_graph(tmp_path / "a.onnx", body), expected)


def test_scaling_in_a_function_with_weights_in_another_file(tmp_path):
    scale = '<domain: "local", opset_import: ["": 13]> Scale (a, c) => (b) { b = Div(a, c) }'
    path = write_graph(tmp_path / "a.onnx", f"z = local.Scale(x, c) {MEANS}(z)", functions=scale)
    model = onnx.load(path)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([255]), "c"))
    onnx.save(model, path, save_as_external_data=True, size_threshold=0)
    assert_embeds(path, RAW / 255)


@pytest.mark.parametrize(
    ("x", "body", "expected"),
    [
        ("float[N, 8, 8, 3]", "z = Transpose<perm=[0, 3, 1, 2]>(x)", CENTRED),
        ("uint8[1, 3, 8, 8]", "z = Cast<to=1>(x)", RAW),
        (
            "float[N, 1, 8, 8]",
            "z = Concat<axis=1>(x, x)",
            (CENTRED @ [0.299, 0.587, 0.114])[:, None].repeat(2, 1),
        ),
    ],
)
def test_other_kinds_of_input(tmp_path, x, body, expected):
    assert_embeds(write_graph(tmp_path / "a.onnx", f"{body} {MEANS}(z)", x), expected)


@pytest.mark.parametrize("shape", [(1, -1), (1, 3), (3,), (2, 3), (2, -1), (4, 3, 1, 1)])
def test_a_batch_size_that_tracing_left_inside(tmp_path, shape):
    body = constant("s", *shape, kind="int64") + "a = GlobalAveragePool(x) y = Reshape(a, s)"
    assert_embeds(write_graph(tmp_path / "a.onnx", body), CENTRED)


def test_images_of_a_batch_do_not_affect_each_other(tmp_path):
    body = f"{MEANS}(x) length = ReduceL2(y) unit = Div(y, length)"
    path = write_graph(tmp_path / "a.onnx", body, outputs="float[] unit")
    assert_embeds(path, CENTRED / np.linalg.norm(CENTRED, axis=1, keepdims=True))


def test_the_embedding_among_several_outputs(tmp_path):
    def model(*outputs):
        body = (
            f"{MEANS}(x) length = ReduceL2<axes=[1]>(y) map = Relu(x) z = Neg(y) feature = Abs(y)"
        )
        names = ", ".join(f"float[] {name}" for name in outputs)
        return write_graph(tmp_path / "a.onnx", body, outputs=names)

    assert_embeds(model("length", "map", "y"), CENTRED)
    assert_embeds(model("y", "feature"), abs(CENTRED))
    assert_embeds(model("y", "z"), -CENTRED, embedding_output="z")
    with pytest.raises(ValueError, match="may be y or z; choose with --onnx-output"):
        open_model(model("y", "z"))
    with pytest.raises(ValueError, match="no output 'w', only y, z"):
        open_model(model("y", "z"), ModelOptions(embedding_output="w"))
    with pytest.raises(ValueError, match=r"gives \(1, 3, 8, 8\), not \(batch, width\)"):
        open_model(model("map"))


def test_the_user_may_give_the_range_and_the_order(tmp_path, pair_file, capsys):
    path = write_graph(tmp_path / "a.onnx", f"{MEANS}(x)")
    assert_embeds(path, RAW[:, ::-1] / 255, pixel_range=(0, 1), channel_order="bgr")
    command = ["verify", str(path), "--pairs", str(pair_file)]
    assert main(command) == 0
    assert "8x8 RGB pixels from -1 to 1" in capsys.readouterr().err
    assert main([*command, "--pixel-range", "-2", "2", "--channel-order", "bgr"]) == 0
    assert "BGR pixels from -2 to 2" in capsys.readouterr().err
    assert main([*command, "--pixel-range", "1", "1"]) == 1
    assert "--pixel-range 1 1" in capsys.readouterr().err


def test_a_gpu_build_is_given_pips_cuda_libraries_first(tmp_path, monkeypatch, capsys):
    calls, on_cpu = [], onnxruntime.InferenceSession

    def session(model, options, providers):
        calls.append(providers[0])
        return on_cpu(model, options, ["CPUExecutionProvider"])

    def preload():
        calls.append("preload")
        print("Skip loading CUDA and cuDNN DLLs since torch is imported.")

    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    monkeypatch.setattr(onnxruntime, "preload_dlls", preload)
    assert_embeds(write_graph(tmp_path / "a.onnx", f"{MEANS}(x)"), CENTRED)
    assert calls[calls.index("CUDAExecutionProvider") - 1] == "preload"
    assert capsys.readouterr().out == ""
