"""What `--init` and `--init-head` carry into a new run, and what the log says of it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from mpsoftmax import cli
from mpsoftmax.core.checkpoint import Checkpoint
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.training.first_trunk import first_model, with_framework
from mpsoftmax.face.trunks.store import save_model
from tests.face.trunks.samples import trained_looking


@pytest.fixture
def log(tiny, capfd):
    def log(flags):
        assert cli.main([*tiny, "--steps", "1", "--lr", "0", *flags.split()]) == 0
        return capfd.readouterr().err

    return log


def stored(run, name="weight"):
    return Checkpoint(Path(run, "last", "head"), "head").whole(name)


def convert(*arguments):
    assert cli.main(["convert", *arguments]) == 0


def test_the_log_opens_with_the_input_size_and_says_what_is_new(log, faces):
    (faces / "notes.txt").touch()
    first, *rest = log("--image-size 24 16 --output old").splitlines()
    assert "24 × 16 pixels" in first and "notes.txt" in "".join(rest)
    text = log("--init old --output new")
    assert "24 × 16 pixels" in text.splitlines()[0]
    assert "Trunk from old/last/" in text and "The head is new" in text
    assert "head is new" not in log("--resume new --steps 2")
    log("--loss softmax --init-head old --output plain")
    assert np.array_equal(stored("plain"), stored("old"))


@pytest.mark.parametrize("flags", ["--framework gluon --gpus 3", "--framework torch"])
def test_people_keep_their_rows_when_others_come_and_go(log, faces, flags):
    log(f"{flags} --loss adaface --steps 3 --seed 1 --output old")
    (faces / "p4").rename(faces / "a")
    shutil.copytree(faces / "p0", faces / "p20")
    log(f"{flags} --loss adaface --output fresh")
    text = log(f"{flags} --loss adaface --init-head old --output new")
    assert "by name: 8 kept, 2 new, 1 dropped" in text
    old, fresh = stored("old"), stored("fresh")
    expected = np.concatenate([fresh[:1], old[:3], fresh[4:5], old[3:4], old[5:]])
    assert np.array_equal(stored("new"), expected)
    # AdaFace's running deviation falls from 100 with every step, and has gone on falling.
    deviations = [stored(run, "norm_statistics")[1] for run in ("fresh", "old", "new")]
    assert deviations[0] > deviations[1] > deviations[2]


@pytest.mark.parametrize("flags", ["", "--sub-centers 3 --framework torch"])
def test_names_follow_a_head_through_convert_and_into_checkpoints(log, faces, flags):
    log(f"{flags} --seed 1 --output old")
    convert("old", "weight.npy")
    convert("weight.npy", "converted")
    shutil.rmtree(faces / "p0")
    for source in ("converted", "old/last/head", "old/checkpoints/step-000000001/head"):
        assert "8 kept, 0 new, 1 dropped" in log(
            f"{flags} --init-head {source} --output new --overwrite"
        )
        assert np.array_equal(stored("new"), stored("old")[1:])


def test_a_head_without_names_goes_by_position_or_by_label_number(log, refusal, faces):
    weight = np.random.default_rng(0).standard_normal((30, 16), np.float32)
    for name, rows in (("few", 5), ("many", 30)):
        np.save(f"{name}.npy", weight[:rows])
        convert(f"{name}.npy", name)
    assert "by position" in log("--init-head few --output a")
    assert np.array_equal(stored("a")[:5], weight[:5])
    assert "no labels.json" in refusal("--init-head many")
    for person in range(9):
        (faces / f"p{person}").rename(faces / str(3 * person))
    assert "by label number: 9 kept, 0 new, 21 dropped" in log("--init-head many --output b")
    assert np.array_equal(stored("b"), weight[sorted(range(0, 27, 3), key=str)])


def test_a_head_that_does_not_fit_is_refused(log, refusal, faces):
    log("--output old")
    assert "is not a saved head" in refusal("--init-head faces")
    shutil.rmtree(faces / "p0")
    assert "embedding_size 16, and this run has 8" in refusal("--init-head old --embedding-size 8")
    assert "sub_centers 1, and this run has 3" in refusal("--init-head old --sub-centers 3")
    for folder in list(faces.iterdir()):
        folder.rename(faces / f"other_{folder.name}")
    assert "has none of the people in" in refusal("--init-head old")
    Path("old/last/labels.json").write_text('{"format_version": 1, "classes": ["p0"]}')
    assert "does not list 9 different names" in refusal("--init-head old")


def test_a_trained_vit_picks_pytorch_and_trains_as_the_config_says(tmp_path):
    save_model(trained_looking("vit_t", 4, (9, 9)), tmp_path)
    for asked, trained in [("vit_t_dp005_mask0", "vit_t_dp005_mask0"), ("vit_s", "vit_t")]:
        config = FaceConfig(steps=1, trunk=asked, init=str(tmp_path))
        assert first_model(config).spec.name == trained
    assert with_framework(FaceConfig(steps=1, init=str(tmp_path))).framework == "torch"
