import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from mpsoftmax.face.trunks import store
from mpsoftmax.face.trunks.store import load_model, save_model
from mpsoftmax.face.trunks.torch import Trunk
from tests.face.trunks.samples import relative_error, trained_looking


def assert_same(loaded, model):
    assert loaded.spec == model.spec
    assert all(np.array_equal(loaded.weights[name], model.weights[name]) for name in model.weights)


def test_a_run_folder_gives_its_best_model_or_else_its_last(tmp_path):
    last, best = trained_looking(seed=1), trained_looking(seed=2)
    save_model(last, tmp_path / "last")
    assert_same(load_model(tmp_path), last)
    save_model(best, tmp_path / "best")
    assert_same(load_model(tmp_path), best)
    assert_same(load_model(tmp_path / "last"), last)
    assert_same(load_model(tmp_path / "last" / "model.safetensors"), last)


def test_format_version_1_keeps_loading_and_keeps_its_meaning():
    model = load_model(Path(__file__).parents[2] / "fixtures" / "v1" / "face_model")
    pixels = np.arange(3 * 8 * 8, dtype=np.uint8).reshape(1, 3, 8, 8)
    expected = np.array([[0.1095711, 0.3570912, -0.115128]])
    assert relative_error(Trunk(model).embed(pixels), expected) < 1e-5


def test_a_failed_save_leaves_the_previous_model(tmp_path, monkeypatch):
    model = trained_looking(seed=1)
    save_model(model, tmp_path)

    def disk_full(_descriptor):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="no space"):
        save_model(trained_looking(seed=2), tmp_path)
    assert_same(load_model(tmp_path), model)
    assert os.listdir(tmp_path) == ["model.safetensors"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "cannot load .*model.safetensors"),
        (lambda data: b"", "cannot load .*model.safetensors"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: safetensors.numpy.save({"a": np.zeros(1)}), "not a trunk that mpsoftmax"),
    ],
)
def test_a_damaged_model_is_named(tmp_path, damage, message):
    save_model(trained_looking(), tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path)


def test_a_later_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(store, "FORMAT_VERSION", "2")
        save_model(trained_looking(), tmp_path)
    with pytest.raises(ValueError, match="version '2' needs a newer mpsoftmax"):
        load_model(tmp_path)


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(ValueError, match="is not a model folder"):
        load_model(tmp_path)
    with pytest.raises(ValueError, match="absent does not exist"):
        load_model(tmp_path / "absent")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {f"module.{name}": tensor for name, tensor in state.items()},
        lambda state: {"epoch": 3, "state_dict_backbone": state},
    ],
)
def test_an_arcface_torch_file_tells_its_architecture(tmp_path, wrap):
    model = trained_looking("mobilefacenet", 24, (112, 112))
    torch.save(wrap(Trunk(model).state_dict()), tmp_path / "model.pt")
    assert_same(load_model(tmp_path / "model.pt"), model)


def test_another_network_is_refused(tmp_path):
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "model.pt")
    with pytest.raises(ValueError, match="none of iresnet18"):
        load_model(tmp_path / "model.pt")


def test_a_torch_file_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": MakesFolder()}, tmp_path / "model.pt")
    with pytest.raises(ValueError, match="would run code"):
        load_model(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()
