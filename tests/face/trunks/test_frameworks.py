import numpy as np
import pytest
import torch

from mpsoftmax.face.trunks import gluon as gluon_trunks
from mpsoftmax.face.trunks import torch as torch_trunks
from mpsoftmax.gluon.compat import mx
from tests.face.trunks import reference
from tests.face.trunks.samples import pixels_for, relative_error, trained_looking


@pytest.fixture(scope="module", params=["small", "iresnet18", "mobilefacenet"])
def model(request):
    return trained_looking(request.param)


def hybridized(model, devices=1):
    trunk = gluon_trunks.Trunk(model, [mx.cpu(index) for index in range(devices)])
    trunk.hybridize()
    return trunk


@pytest.mark.parametrize("build", [torch_trunks.Trunk, hybridized])
def test_embeddings_match_the_reference_and_leave_the_weights_alone(model, build):
    trunk, pixels = build(model), pixels_for(model)
    assert relative_error(trunk.embed(pixels), reference.embed(model, pixels)) < 1e-5
    saved = trunk.to_model()
    assert saved.spec == model.spec
    assert all(np.array_equal(saved.weights[name], model.weights[name]) for name in model.weights)


@pytest.mark.parametrize("name", ["iresnet18", "mobilefacenet"])
def test_an_embedding_as_wide_as_a_last_map_of_one_pixel(name):
    model = trained_looking(name, 512, (16, 16))
    pixels = pixels_for(model)
    assert relative_error(hybridized(model).embed(pixels), reference.embed(model, pixels)) < 1e-5


def test_a_training_step_is_the_same_in_both_frameworks(model):
    # In float32, rounding moves activations across zero, where the gradient jumps.
    pixels = pixels_for(model, rows=6).astype(np.float64)
    upstream = np.random.default_rng(1).standard_normal((6, 16))

    in_torch = torch_trunks.Trunk(model).double()
    in_torch.embed(pixels)  # It must hand the trunk back in training mode.
    in_torch(torch.tensor(pixels)).backward(torch.tensor(upstream))
    torch.optim.SGD(in_torch.parameters(), lr=0.01).step()

    in_gluon = hybridized(model)
    in_gluon.cast("float64")
    with mx.autograd.record():
        embeddings = in_gluon(mx.nd.array(pixels, dtype=np.float64))
    embeddings.backward(mx.nd.array(upstream, dtype=np.float64))
    mx.gluon.Trainer(in_gluon.collect_params(), "sgd", {"learning_rate": 0.01}).step(1)

    def change(trunk, suffix):
        weights = trunk.to_model().weights
        names = [name for name in weights if name.endswith(suffix)]
        return np.concatenate([(weights[name] - model.weights[name]).ravel() for name in names])

    # Running variances differ by design: only PyTorch's are unbiased.
    for suffix in ("weight", "bias", "running_mean"):
        assert relative_error(change(in_gluon, suffix), change(in_torch, suffix)) < 1e-4
    frozen = model.spec.name == "iresnet18"
    last_scale = list(model.weights)[-4]
    assert change(in_gluon, last_scale).any() != frozen
    assert change(in_torch, last_scale).any() != frozen


def test_gluon_saves_the_mean_of_the_devices_statistics():
    trunk = hybridized(trained_looking(), devices=2)
    for value, copy in zip((1, 4), trunk.collect_params()["features.running_var"].list_data()):
        copy[:] = value
    assert set(trunk.to_model().weights["features.running_var"]) == {2.5}


def test_a_saved_model_does_not_follow_later_training():
    model = trained_looking()
    trunk = torch_trunks.Trunk(model)
    saved = trunk.to_model()
    torch.nn.init.zeros_(trunk.fc.weight)
    assert saved.weights["fc.weight"].any() and model.weights["fc.weight"].any()


def test_autocast_and_channels_last_reach_the_last_convolution():
    model = trained_looking(image_size=(32, 32))
    trunk = torch_trunks.Trunk(model).to(memory_format=torch.channels_last).eval()
    seen = []
    trunk.stage3.register_forward_hook(lambda _module, _inputs, output: seen.append(output))
    pixels = pixels_for(model)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        embeddings = trunk(torch.tensor(pixels).contiguous(memory_format=torch.channels_last))
    assert seen[0].dtype == torch.bfloat16
    assert seen[0].is_contiguous(memory_format=torch.channels_last)
    assert embeddings.dtype == torch.float32
    assert relative_error(embeddings.numpy(), reference.embed(model, pixels)) < 2**-5


def test_torch_compiles_a_trunk_as_one_graph():
    model = trained_looking("iresnet18")
    trunk, pixels = torch_trunks.Trunk(model), torch.tensor(pixels_for(model))
    compiled = torch.compile(trunk, fullgraph=True, backend="eager")
    assert torch.equal(compiled(pixels), trunk(pixels))
