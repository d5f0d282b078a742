"""Graphs that other tools wrote; our own exports are read back in the export tests."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from mpsoftmax.face.verification.models import open_model
from mpsoftmax.gluon.compat import mx
from tests.face.trunks.samples import relative_error

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 3, 112, 112), dtype=np.uint8)
MEANS = PIXELS.mean(axis=(2, 3))


def write_onnx(path, scale_inside=False, batch="N", domain=""):
    """The embedding is each channel's mean."""
    scaling = [
        helper.make_node("Sub", ["x", "middle"], ["centred"], "_minusscalar0"),
        helper.make_node("Mul", ["centred", "scale"], ["scaled"], "_mulscalar0"),
    ]
    source = "scaled" if scale_inside else "x"
    graph = helper.make_graph(
        [
            *scaling * scale_inside,
            helper.make_node("GlobalAveragePool", [source], ["y"], domain=domain),
        ],
        "means",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [batch, 3, "h", "w"])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [
            numpy_helper.from_array(np.array(127.5, np.float32), "middle"),
            numpy_helper.from_array(np.array(1 / 128, np.float32), "scale"),
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=6)
    onnx.save(model, path)
    return path


def write_mxnet(folder, epochs=(0,)):
    """A training graph whose embedding is each channel's mean, times the epoch plus one."""
    means = mx.sym.Pooling(mx.sym.var("data"), global_pool=True, pool_type="avg", name="pool")
    embedding = mx.sym.FullyConnected(means, num_hidden=3, no_bias=True, name="fc1")
    head = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(embedding, num_hidden=5, name="fc7"))
    for epoch in epochs:
        weights = {"fc1_weight": mx.nd.eye(3) * (epoch + 1), "fc7_weight": mx.nd.ones((5, 3))}
        mx.model.save_checkpoint(str(folder / "model"), epoch, head, weights, {})
    return folder / "model-symbol.json"


def make_custom(symbol_file, name):
    graph = json.loads(symbol_file.read_text())
    next(node for node in graph["nodes"] if node["name"] == name)["op"] = "Custom"
    symbol_file.write_text(json.dumps(graph))


def assert_embeds(path, expected):
    embed, image_size, _ = open_model(path)
    assert image_size == (112, 112)
    assert relative_error(embed(PIXELS), expected) < 1e-4


@pytest.mark.parametrize("batch", ["N", 1, 2])
@pytest.mark.parametrize(("scale_inside", "divisor"), [(False, 127.5), (True, 128)])
def test_onnx_pixels_are_scaled_exactly_once(tmp_path, scale_inside, divisor, batch):
    assert_embeds(write_onnx(tmp_path / "a.onnx", scale_inside, batch), (MEANS - 127.5) / divisor)


def test_mxnet_takes_fc1_at_the_latest_epoch_or_the_named_one(tmp_path):
    symbol_file = write_mxnet(tmp_path, epochs=(1, 9999, 10000))
    assert_embeds(symbol_file, MEANS * 10001)
    assert_embeds(tmp_path / "model-0001.params", MEANS * 2)


def test_a_custom_mxnet_operator_is_dropped_with_the_head_or_refused(tmp_path):
    symbol_file = write_mxnet(tmp_path)
    make_custom(symbol_file, "fc7")
    assert_embeds(tmp_path, MEANS)
    make_custom(symbol_file, "pool")
    with pytest.raises(ValueError, match=r"operator Custom \(pool\) is not one that may run"):
        open_model(symbol_file)


def test_a_custom_onnx_operator_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"custom operator mine\.GlobalAveragePool"):
        open_model(write_onnx(tmp_path / "a.onnx", domain="mine"))


@pytest.mark.parametrize("name", ["a.onnx", "model-symbol.json", "model-0000.params"])
def test_a_truncated_file_gets_one_line(tmp_path, name):
    write_mxnet(tmp_path)
    write_onnx(tmp_path / "a.onnx")
    file = tmp_path / name
    file.write_bytes(file.read_bytes()[:60])
    with pytest.raises(ValueError, match=rf"^cannot use the model .*{name}: .+$"):
        open_model(file)


def test_what_is_missing_or_ambiguous_is_named(tmp_path):
    with pytest.raises(ValueError, match="holds no model"):
        open_model(tmp_path)
    symbol_file = write_mxnet(tmp_path)
    write_onnx(tmp_path / "a.onnx")
    with pytest.raises(ValueError, match=r"several models \(a.onnx, model-symbol.json\)"):
        open_model(tmp_path)
    notes = (tmp_path / "model-0000.params").rename(tmp_path / "notes.txt")
    with pytest.raises(ValueError, match=r"no model-NNNN\.params"):
        open_model(symbol_file)
    with pytest.raises(ValueError, match=r"notes\.txt is not a model"):
        open_model(notes)
