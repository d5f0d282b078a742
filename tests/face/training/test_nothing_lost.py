"""What a run keeps: other people's files, its own input, the best weights and whose they are."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from mpsoftmax import cli
from mpsoftmax.convert.labels import find_head
from mpsoftmax.core.checkpoint import Checkpoint
from mpsoftmax.face.training.recipe import FaceJob
from mpsoftmax.face.trunks.store import load_model
from tests.crashes import contents, snapshots
from tests.face.training import runs

EACH_STEP = "--verify-every 1 --schedule step --warmup 0 --keep-checkpoints 9"


@pytest.fixture
def score(monkeypatch):
    def score(*accuracies):
        remaining = iter(accuracies)
        monkeypatch.setattr(FaceJob, "evaluate", lambda _: {"accuracy/set": next(remaining)})

    return score


def head(folder):
    return Checkpoint(Path(folder, "head"), "head").whole("weight")


def weights(model):
    return load_model(model).weights["fc.weight"], head(model)


def test_other_files_stay_in_every_folder_of_a_run(train):
    def add(*names):
        for name in names:
            Path("run", name).parent.mkdir(parents=True, exist_ok=True)
            Path("run", name).write_text("mine")

    def mine():
        return sorted(str(name) for name, content in contents("run").items() if content == b"mine")

    names = ["best/head/head-tuned.safetensors", "last/head/classifier.pt", "last/lstm-old.json"]
    add(*names)
    flags = "--pairs pairs.txt --keep-checkpoints 1 --output run"
    train(f"{flags} --steps 1")
    add("checkpoints/step-000000001/head/notes.txt")
    train(f"{flags} --steps 2 --resume")
    add("checkpoints/step-000000002/face.onnx")
    train(f"{flags} --steps 1 --overwrite")
    moved = ["step-000000001.others/head/notes.txt", "step-000000002.others/face.onnx"]
    assert mine() == sorted([*names, *(f"checkpoints/{name}" for name in moved)])
    assert len(list(Path("run/checkpoints").glob("*.others/**/*.*"))) == 2


def test_a_new_run_never_removes_what_it_starts_from(train, refusal):
    train("--steps 1 --output run")
    before = contents("run")
    Path("link").symlink_to("run/last")
    for source in ("--init run", "--init link", "--init-head run/checkpoints/step-000000001"):
        assert "is this command's input" in refusal(f"{source} --output run --overwrite")
    assert contents("run") == before
    train("--config run/config.yaml --output run --overwrite")

    Path("own").mkdir()
    Path("own/config.yaml").write_text("trunk: small  # for now\n")
    assert "command's input" in refusal("--config own/config.yaml --output own --overwrite")
    shutil.copy("run/last/model.safetensors", "run/start.safetensors")
    train("--init run/start.safetensors --output run --overwrite")


def test_resuming_names_the_person_who_differs(train, refusal, faces):
    train("--steps 1 --output run")
    shutil.rmtree("run/last")  # The checkpoint knows them itself.
    before = contents("run")
    (faces / "p0").rename(faces / "zoe")
    line = refusal("--resume run")
    assert "its person 'p0' is not in the data" in line and "--init-head run" in line
    shutil.copytree(faces / "zoe", faces / "p0")
    assert "the data's person 'zoe' is new" in refusal("--resume run")
    assert contents("run") == before


def test_people_are_known_through_pack(train, refusal, faces, capfd):
    def pack(name):
        assert cli.main(["pack", str(faces), name, "--size", "16"]) == 0
        capfd.readouterr()

    train("--steps 1 --output run")
    pack("first")
    train("--data first --resume run --steps 2")
    (faces / "p0").rename(faces / "zoe")
    pack("second")
    assert "its person 'p0' is not" in refusal("--data second --resume run")
    train("--data second --init-head run --lr 0 --steps 1 --output new")
    assert np.array_equal(head("new/last")[:8], head("run/last")[1:])
    Path("first/labels.json").unlink()  # Then there are only numbers to go by.
    train("--data first --resume run --steps 3")


@pytest.mark.parametrize("devices", ["--framework gluon --gpus 3", "--framework torch"])
def test_a_trunk_and_a_head_from_one_run_are_of_one_step(train, score, devices):
    score(0.5, 0.9, 0.6)
    train(f"{devices} {EACH_STEP} --steps 2 --output run")
    for model, step in (("best", 1), ("last", 2)):
        assert np.array_equal(head(f"run/{model}"), head(f"run/checkpoints/step-{step:09}"))
    assert not np.array_equal(head("run/best"), head("run/last"))
    for trunk, saved_head, expected in [
        ("run", "run", "best"),
        ("run/last", "run", "last"),
        ("run", "run/last/head", "last"),
    ]:
        score(0.5, 0.5)
        sources = f"--init {trunk} --init-head {saved_head}"
        train(f"{devices} {sources} --lr 0 --steps 1 --output new --overwrite")
        np.testing.assert_equal(weights("new/last"), weights(f"run/{expected}"))


def test_a_stopped_run_has_a_model_and_a_killed_one_a_head(tiny, monkeypatch):
    monkeypatch.setattr(FaceJob, "learning_rate", runs.signalling(signal.SIGTERM, 2))
    assert cli.main([*tiny, "--output", "run"]) == 128 + signal.SIGTERM
    expected = head("run/checkpoints/step-000000002")
    assert np.array_equal(weights("run/last")[1], expected)
    shutil.rmtree("run/last")
    assert cli.main(["convert", "run", "weight.npy"]) == 0
    assert np.array_equal(np.load("weight.npy"), expected)
    assert "p8" in Path("weight.labels.json").read_text()


def test_fine_tuning_that_only_harms_keeps_the_first_model(train, score):
    train("--steps 1 --output base")
    score(0.9, 0.6, 0.7, 0.95)
    flags = f"--init base --init-head base {EACH_STEP} --resume --output run"
    for steps in (1, 2):
        summary = train(f"{flags} --steps {steps}")
        assert (summary["best_step"], summary["accuracy_best"]) == (0, 0.9)
        np.testing.assert_equal(weights("run/best"), weights("base/last"))
    assert find_head(Path("run")) == Path("run/best/head")
    assert train(f"{flags} --steps 3")["best_step"] == 3
    np.testing.assert_equal(weights("run/best"), weights("run/last"))


def test_a_run_never_stands_for_the_random_head_that_it_began_with(train, score):
    train("--steps 1 --output base")
    score(0.9, 0.6, 0.95)
    for steps, model in ((1, "last"), (2, "best")):
        train(f"--init base --new-head random {EACH_STEP} --resume --output run --steps {steps}")
        assert find_head(Path("run")) == Path("run", model, "head")


def test_fine_tuning_that_fails_before_its_first_checkpoint_starts_again(train, refusal):
    train("--steps 1 --output base")
    flags = "--init base --pairs pairs.txt --resume --output run"
    assert "all skipped" in refusal(f"{flags} --lr 1e30 --warmup 0 --max-skipped 2 --steps 9")
    train(f"{flags} --lr 0.01")
    for name in ("checkpoints", "last"):
        shutil.rmtree(Path("run", name))
    assert "would replace its best model" in refusal(flags)


def test_no_kill_leaves_a_mixed_model_or_an_unfinished_checkpoint(train):
    flags = f"{EACH_STEP} --keep-checkpoints 1 --resume --output"
    train(f"--steps 1 {flags} run")
    old = weights("run/last")
    with snapshots("run") as killed:
        train(f"--steps 2 {flags} run")
    new = weights("run/last")
    for run in killed:
        trunk = load_model(run).weights["fc.weight"]
        expected = old if np.array_equal(trunk, old[0]) else new
        if find_head(run) == run / "last/head":
            np.testing.assert_equal(weights(run / "last"), expected)
    # One of each kind: an unfinished new checkpoint, a half removed old one, a half moved model.
    for left in ("*/*2.partial", "*/*1.partial/run.json", "last/.*.draft", "last/.*.ready/old-0"):
        run = next(run for run in killed if any(run.glob(left)))
        train(f"--steps 2 {flags} {run}")
        np.testing.assert_equal(weights(run / "last"), new)
        assert len(contents(run)) == len(contents("run"))
