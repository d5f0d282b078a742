from pathlib import Path

import numpy as np
import pytest

from mpsoftmax import cli
from mpsoftmax.core.checkpoint import Checkpoint
from mpsoftmax.face.data import decode_image
from mpsoftmax.face.trunks.store import load_model, save_model
from mpsoftmax.face.verification.batches import normalised
from mpsoftmax.face.verification.models import open_model
from tests.face.training.runs import assert_same_run
from tests.face.trunks import reference
from tests.face.trunks.samples import relative_error, trained_looking

MODEL = trained_looking()


def head_of(model):
    return Checkpoint(Path(model, "head"), "head").whole("weight")


@pytest.fixture(autouse=True)
def pixels(tiny, faces):
    save_model(MODEL, "start")
    images = [decode_image(file, MODEL.spec.image_size) for file in sorted(faces.glob("*/*"))]
    return np.stack(images).transpose(0, 3, 1, 2)


@pytest.mark.parametrize("file", ["a.onnx", "a-symbol.json"])
def test_pytorch_trains_and_resumes_an_imported_model(train, pixels, capfd, file):
    assert cli.main(["export", "start", "--output", file]) == 0
    capfd.readouterr()
    flags = f"--init {file} --framework torch --schedule step --warmup 0"
    assert train(f"{flags} --output straight")["framework"] == "torch"
    train(f"{flags} --steps 2 --output run")
    Path(file).unlink()
    train("--resume run")
    assert_same_run("run", "straight")
    assert (
        relative_error(open_model(Path("run")).embed(pixels), reference.embed(MODEL, pixels)) > 0.01
    )


@pytest.mark.parametrize(
    "flags",
    [
        "--framework gluon --gpus 2 --sub-centers 2",
        "--framework torch",
        pytest.param("--framework torch --gpus 3", marks=pytest.mark.slow),
    ],
)
def test_a_new_head_starts_from_its_peoples_means(train, pixels, flags):
    train(f"--init start {flags} --lr 0 --steps 1 --output run")
    means = normalised(normalised(reference.embed(MODEL, pixels)).reshape(9, 3, -1).sum(1))
    rows = head_of("run/last").reshape(9, -1, means.shape[1])
    assert relative_error(normalised(rows[:, 0]), means) < 1e-5


@pytest.mark.parametrize("framework", ["gluon", "torch"])
def test_the_head_has_its_own_rate_and_the_trunk_can_wait(train, framework):
    flags = f"--init start --framework {framework} --steps 1 --warmup 0"
    train(f"{flags} --lr 0.02 --trunk-wait 1 --output waits")
    train(f"{flags} --lr 0.5 --head-lr 0.02 --output own")
    np.testing.assert_allclose(head_of("own/last"), head_of("waits/last"), rtol=1e-5, atol=1e-8)
    waited, moved = (load_model(run).weights["fc.weight"] for run in ("waits", "own"))
    assert np.array_equal(waited, MODEL.weights["fc.weight"]) and not np.allclose(waited, moved)
