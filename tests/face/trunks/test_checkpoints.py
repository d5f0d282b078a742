"""PyTorch checkpoints as training scripts save them."""

import argparse
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from mpsoftmax.face.trunks.architectures import TrunkSpec
from mpsoftmax.face.trunks.store import load_model
from tests.face.trunks import own_torch
from tests.face.trunks.samples import trained_looking

MODEL = trained_looking("small", 4, (112, 112))
STATE = {name: torch.tensor(weight) for name, weight in MODEL.weights.items()}
HEAD = {"head.weight": torch.ones(7, 4)}


class EasyDict(dict):
    pass


def under(prefix, state=STATE):
    return {prefix + name: tensor for name, tensor in state.items()}


def assert_is_the_model(path):
    loaded = load_model(path)
    assert loaded.spec == MODEL.spec
    np.testing.assert_equal(loaded.weights, MODEL.weights)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("best.pth.tar", {"state_dict": under("module."), "best": np.float64(0.9), "epoch": 3}),
        ("a.pth", {"model": STATE, "args": argparse.Namespace(data=Path("faces"))}),
        ("a.pt", {"model_state_dict": STATE | HEAD, "config": EasyDict(lr=0.1)}),
        ("a.ckpt", {"state_dict": under("backbone._orig_mod.") | HEAD, "history": np.ones(3)}),
        ("a.PT", {"net": STATE, "optimizer": {"state": {0: {"momentum_buffer": torch.ones(2)}}}}),
    ],
)
def test_the_trunk_is_found_among_whatever_else_was_saved(tmp_path, name, content):
    torch.save(content, tmp_path / name)
    assert_is_the_model(tmp_path / name)


@pytest.mark.parametrize(
    "layer",
    [
        {"projection.weight": torch.ones(30, 4)},
        {"logits.weight": torch.ones(3, 4), "logits.bias": torch.ones(3)},
        {"W": torch.ones(4, 30)},
    ],
)
def test_a_classifier_under_any_name_is_left_out_and_named(tmp_path, layer):
    torch.save(under("module.", STATE | layer), tmp_path / "a.pt")
    assert_is_the_model(tmp_path / "a.pt")
    assert load_model(tmp_path / "a.pt").note.startswith(f"{next(iter(layer))} in a.pt is left out")


def test_the_old_format_safetensors_and_a_work_folder(tmp_path):
    torch.save(STATE, tmp_path / "backbone.pth", _use_new_zipfile_serialization=False)
    assert_is_the_model(tmp_path)
    safetensors.torch.save_file(under("model."), tmp_path / "model.safetensors")
    assert_is_the_model(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"model": STATE, "ema": dict(STATE)}, "several trunks, under '(model|ema)' and"),
        (STATE | {"stage1.4.weight": torch.ones(1)}, "small has no place for its weight 'stage1.4"),
        (STATE | {"last.weight": torch.ones(4, 4)}, "no place for its weight 'last.weight'"),
        (dict(list(under("net.").items())[:-1]), r"it lacks 'net\..*', a weight of small"),
        ({"a.weight": torch.ones(1)}, "are none of iresnet18"),
        (STATE | under("module."), "both with and without"),
        (torch.nn.Linear(2, 2), "A pickled module"),
    ],
)
def test_what_is_ambiguous_or_another_network_is_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "a.pt")
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path / "a.pt")


def test_a_function_that_the_file_names_is_not_called(tmp_path):
    class Writes:
        def __reduce__(self):
            return np.save, (str(tmp_path / "ran.npy"), 1)

    torch.save({"model": STATE, "extra": Writes()}, tmp_path / "a.pt")
    assert_is_the_model(tmp_path / "a.pt")
    assert not (tmp_path / "ran.npy").exists()


@pytest.mark.parametrize("name", ["iresnet200", "mobilefacenet_large", "vit_t", "vit_s"])
def test_each_architecture_is_told_from_its_weights(tmp_path, name):
    spec = TrunkSpec(name, 8)
    # Views of one number keep the file small.
    one = torch.ones((), dtype=torch.float16)
    torch.save({key: one.expand(shape) for key, shape in spec.shapes().items()}, tmp_path / "a.pt")
    assert load_model(tmp_path / "a.pt").spec == spec


def test_a_users_checkpoint_loads_into_the_trunk_that_they_name(tmp_path):
    network = own_torch.Network(4)
    network(torch.ones(2, 3, 16, 16))
    state = network.state_dict() | {"projection.weight": torch.ones(30, 4)}
    torch.save({"state_dict": under("module.", state)}, tmp_path / "a.pt")
    own = TrunkSpec("tests.face.trunks.own_torch:Network", 4, (16, 16))
    weights = load_model(tmp_path / "a.pt", own).weights
    assert np.array_equal(weights["fc.1.weight"], network.fc[1].weight.detach())
    assert weights["order"].dtype == np.int64
    torch.save(STATE, tmp_path / "b.pt")
    with pytest.raises(ValueError, match=r"are not those of tests\.face"):
        load_model(tmp_path / "b.pt", own)
