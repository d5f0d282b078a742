"""MXNet graphs and users' Gluon blocks as trunks."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mpsoftmax.face.trunks.architectures import TrunkSpec
from mpsoftmax.face.trunks.frameworks import initial_model
from mpsoftmax.face.trunks.gluon import build_trunk
from mpsoftmax.face.trunks.store import load_model, save_model
from mpsoftmax.gluon.compat import mx
from tests.face.trunks import own_gluon
from tests.face.trunks.samples import pixels_for, relative_error, write_symbol

OWN = TrunkSpec("tests.face.trunks.own_gluon:network", 6, (16, 20))


def test_a_graphs_gradients_are_right_though_mxnets_prelu_is_not(tmp_path):
    model = load_model(write_symbol(tmp_path))
    pixels, upstream = pixels_for(model, 8), np.random.default_rng(1).normal(size=(8, 6))
    trunk = build_trunk(model, [mx.cpu()])
    trunk.hybridize(static_alloc=True, static_shape=True)
    with mx.autograd.record():
        embeddings = trunk(mx.nd.array(pixels, dtype=np.float32))
    embeddings.backward(mx.nd.array(upstream))

    w = {n: torch.tensor(array).double().requires_grad_() for n, array in model.weights.items()}
    x = F.conv2d((torch.tensor(pixels).double() - 127.5) / 128, w["conv_weight"], w["conv_bias"], 2)
    x = F.linear(F.prelu(x, w["act_gamma"]).flatten(1), w["dense_weight"], w["dense_bias"])
    expected = (x - x.mean(0)) / (x.var(0, correction=0) + 1e-3).sqrt() + w["fc1_beta"]
    expected.backward(torch.tensor(upstream))
    assert relative_error(embeddings.asnumpy(), expected.detach().numpy()) < 1e-5
    for name in ("conv_weight", "act_gamma", "dense_weight", "fc1_beta"):
        assert relative_error(trunk.params[name].grad().asnumpy(), w[name].grad.numpy()) < 1e-4


def test_a_users_block_gets_rgb_from_minus_one_to_one_and_keeps_what_it_set():
    model = initial_model(OWN, seed=0)
    assert model.weights["conv0_bias"].tolist() == [1, -1, 0.5, 0]
    with mx.name.NameManager():
        block = own_gluon.network(6)
    for name, weight in model.weights.items():
        parameter = block.collect_params()[name]
        parameter.shape = weight.shape
        parameter.initialize(mx.init.Constant(weight), force_reinit=True)
    pixels, trunk = pixels_for(model), build_trunk(model, [mx.cpu()])
    expected = block(mx.nd.array(pixels / 127.5 - 1)).asnumpy()
    assert relative_error(trunk.embed(pixels), expected) < 1e-5
    assert trunk.params["conv0_bias"].grad_req == "null"
    np.testing.assert_equal(initial_model(OWN, seed=0).weights, model.weights)
    assert (initial_model(OWN, 1).weights["dense0_weight"] != model.weights["dense0_weight"]).any()


def test_in_float16_only_batchnorm_keeps_float32():
    trunk = build_trunk(initial_model(OWN, seed=0), [mx.cpu()])
    trunk.cast("float16")
    for name, parameter in trunk.collect_params().items():
        assert parameter.data().dtype == (np.float32 if "batchnorm" in name else np.float16), name


def test_a_stored_graph_cannot_name_a_custom_operator(tmp_path):
    model = load_model(write_symbol(tmp_path))
    graph = json.loads(model.graph)
    next(node for node in graph["nodes"] if node["name"] == "act")["op"] = "Custom"
    save_model(replace(model, graph=json.dumps(graph)), tmp_path / "changed")
    with pytest.raises(ValueError, match=r"operator Custom \(act\) is not one that may run"):
        load_model(tmp_path / "changed")


def test_parameters_of_another_network_are_named(tmp_path):
    source, file = write_symbol(tmp_path), str(tmp_path / "model-0000.params")
    arrays = mx.nd.load(file)
    del arrays["arg:act_gamma"]
    mx.nd.save(file, arrays)
    with pytest.raises(ValueError, match="lacks the weight 'act_gamma'"):
        load_model(source)


def test_an_old_graph_loads_without_a_word(tmp_path, capfd):
    source = write_symbol(tmp_path)
    graph = json.loads(source.read_text()) | {"attrs": {"mxnet_version": ["int", 10000]}}
    source.write_text(json.dumps(graph))
    assert load_model(source).spec.embedding_size == 6
    assert capfd.readouterr().err == ""
