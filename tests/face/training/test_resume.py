import os
import random
import resource
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from mpsoftmax import cli
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.training.recipe import FaceJob
from mpsoftmax.face.trunks.store import load_model
from mpsoftmax.run import checkpoints, folder
from mpsoftmax.run.devices import Devices
from tests.face.training import runs
from tests.face.training.runs import assert_same_run, steps_kept

# Everything that has state: AdaFace, sampling, augmentation, epochs, a half-filled line of metrics.
FULL = (
    "--loss adaface --sample-rate 0.7 --accumulate 2 --clip-norm 5 --warmup 0.3 --steps 7 "
    "--log-every 2 --verify-every 4 --pairs pairs.txt"
)
KILLS = int(os.environ.get("MPSOFTMAX_KILLS", "3"))


@pytest.fixture
def interrupt(tiny, monkeypatch, capfd):
    def interrupt(flags, step, number=signal.SIGTERM):
        with monkeypatch.context() as patch:
            patch.setattr(FaceJob, "learning_rate", runs.signalling(number, step))
            assert cli.main([*tiny, *flags.split()]) == 128 + number
        assert f"goes on from step-{step:09}" in capfd.readouterr().err

    return interrupt


@pytest.mark.parametrize(
    "devices",
    ["--framework gluon --gpus 3", "--framework torch", "--framework torch --precision float16"],
)
def test_a_signalled_run_goes_on_bit_for_bit(train, interrupt, devices):
    flags = f"{FULL} {devices} --scale 1"
    expected = train(f"{flags} --output whole")
    interrupt(f"{flags} --output run", 3)
    interrupt(f"{flags} --output run --resume", 5, signal.SIGINT)
    assert not Path("run/summary.json").exists()
    assert cli.main(["train", "--resume", "run"]) == 0
    assert_same_run("run", "whole")
    assert steps_kept("run") == [5, 7]
    assert expected["accuracy_best"] is not None


def test_resume_alone_finds_the_latest_run_or_starts_one(train, interrupt):
    assert train("--resume")["output"] == "runs/orl"
    interrupt("", 2)
    assert train("--resume")["output"] == "runs/orl-2"
    assert_same_run("runs/orl-2", "runs/orl")
    assert train("--resume")["steps"] == 4
    assert train("--resume --steps 6")["steps"] == 6
    assert len(runs.losses("runs/orl-2")) == 6


def test_8_to_3_to_1_to_16_contexts_keep_the_weights_and_the_optimizers_state(faces, tmp_path):
    for person in range(9, 17):
        shutil.copytree(faces / f"p{person - 9}", faces / f"p{person}")
    config = FaceConfig(
        data=str(faces), trunk="small", image_size=(16,), embedding_size=8, batch_size=32, steps=4
    )
    for step, count in enumerate([8, 3, 1, 16]):
        job = FaceJob(config, Devices("gluon", count, False))
        if step:
            job.learner.load(tmp_path / f"{step}")
            job.learner.save(tmp_path / "again")
            before, after = (runs.stored_arrays(tmp_path / name) for name in (f"{step}", "again"))
            old, new = (arrays.pop(("devices.json", "statistics")) for arrays in (before, after))
            np.testing.assert_equal(after, before)
            np.testing.assert_allclose(new, np.tile(old.mean(0), (count, 1)), rtol=1e-6)
        job.learner.step(next(job.batches(step)), 0.1)
        job.learner.save(tmp_path / f"{step + 1}")


def test_a_damaged_piece_is_named_and_the_older_checkpoint_serves(train, tiny, refusal, capfd):
    flags = "--checkpoint-every 1 --keep-checkpoints 4"
    train(f"{flags} --output whole")
    shutil.copytree("whole", "run")
    first, second, third, fourth = checkpoints.stored(Path("run"))
    flipped = next(fourth.glob("trunk-*"))
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"x")
    missing = next(third.glob("trainer/trainer-*"))
    missing.unlink()
    manifest = second / "run.json"
    manifest.write_text(manifest.read_text().replace('"step": 2', '"step": 3'))
    shutil.copytree("run", "lost")

    assert cli.main([*tiny, "--resume", "run"]) == 0
    said = capfd.readouterr().err
    for news in (f"{flipped} is damaged", f"{missing} is missing", f"{manifest} is damaged"):
        assert news in said
    assert_same_run("run", "whole")
    assert len(list(Path("run/checkpoints").glob("*.damaged-*"))) == 3

    shutil.rmtree(Path("lost/checkpoints", first.name))
    assert flipped.name in refusal("--resume lost")
    assert steps_kept("lost") == [2, 3, 4]


def test_what_cannot_be_resumed_is_refused_and_left_alone(train, refusal, faces):
    train("--framework gluon --output run")
    before = {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()}
    assert "its batch_size is 12, and this run's is 10" in refusal("--resume run --batch-size 10")
    assert "its framework is gluon" in refusal("--resume run --framework torch")
    assert "past this run's 3 steps" in refusal("--resume run --steps 3")
    assert "elsewhere is not a run" in refusal("--resume elsewhere")
    assert "copy it to elsewhere" in refusal("--resume run --output elsewhere")
    with folder.locked(Path("run")):
        assert "another process is still training" in refusal("--resume run")
        assert "another process is still training" in refusal("--output run --overwrite")
    (faces / "p0" / "0.png").rename(faces / "p1" / "moved.png")
    assert "checksum of the labels" in refusal("--resume run")
    assert {file: file.read_bytes() for file in before} == before
    shutil.rmtree("run/checkpoints")
    assert "would replace its last model" in refusal("--resume run")


@pytest.mark.parametrize("framework", ["gluon", "torch"])
def test_kill_9_at_random_moments_loses_nothing(tiny, framework):
    """Most of such a run's time goes into saving. MPSOFTMAX_KILLS sets their number."""
    flags = [*tiny, "--framework", framework, "--checkpoint-every", "1", "--keep-checkpoints", "1"]
    flags += ["--verify-every", "3", "--pairs", "pairs.txt", "--resume"]
    flags += ["--schedule", "step", "--warmup", "0"]  # A rate that ignores the length of the run.
    moments, reached = random.Random(0), 0
    for _ in range(KILLS):
        job = runs.Process([*flags, "--output", "run", "--steps", "100000"])
        runs.wait_until(lambda before=reached: max(steps_kept("run"), default=0) > before)
        time.sleep(moments.uniform(0, 0.1))
        job.process.kill()
        assert job.end()[0] == -signal.SIGKILL and "Cannot use" not in job.log.read_text()
        assert runs.stored_arrays(checkpoints.stored(Path("run"))[-1])
        reached = steps_kept("run")[-1]
    for output in ("run", "whole"):
        assert runs.Process([*flags, "--output", output, "--steps", str(reached + 2)]).end()[0] == 0
    assert_same_run("run", "whole")
    assert len(list(Path("run/checkpoints").iterdir())) == 1


def test_a_checkpoint_that_does_not_fit_leaves_the_one_before(train, interrupt, tiny):
    train("--output whole")
    interrupt("--output run --keep-checkpoints 1", 2)
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (20_000, 20_000))
    status, line = runs.Process([*tiny, "--resume", "run"], fault=limit).end()
    assert status == 1 and "cannot write run/checkpoints/step-000000004" in line
    assert line.endswith("--resume run goes on from step-000000002")
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000000002"]
    train("--resume run")
    assert_same_run("run", "whole")


def test_a_wholly_damaged_batch_repeats_the_same_one_after_resuming(train, interrupt, faces):
    config = FaceConfig(data=str(faces), trunk="small", image_size=(16,), batch_size=2, steps=4)
    loader = FaceJob(config, Devices("gluon", 1, False))._feed.loader
    for index in next(loader._tasks(2, 3)).indices:
        Path(faces, loader.dataset.images.name(index)).write_bytes(b"\x89PNG broken")
    assert train("--batch-size 2 --output whole")["damaged_images"] == 2
    interrupt("--batch-size 2 --output run", 2)
    train("--batch-size 2 --resume run")
    assert_same_run("run", "whole")


def test_a_smaller_head_starts_a_run_with_more_classes(train, faces):
    train("--output nine")
    shutil.copytree(faces / "p0", faces / "p9")
    train("--init nine --init-head nine/last/head --lr 0 --output ten")
    nine, ten = (runs.stored_arrays(Path(run, "last/head")) for run in ("nine", "ten"))
    assert np.array_equal(ten["head.json", "weight"][:9], nine["head.json", "weight"])


def test_fine_tuning_resumes_once_its_source_is_gone(train, interrupt):
    train("--steps 1 --embedding-size 8 --output source")
    flags = "--init source --init-head source/last/head --resume --output"
    train(f"{flags} whole")
    interrupt(f"{flags} run", 1)
    shutil.rmtree("source")
    interrupt(f"{flags} run", 2)  # The same command, whose embedding size `init` overrules.
    assert cli.main(["train", "--resume", "run"]) == 0
    assert_same_run("run", "whole")
    assert "\ninit: source\n" in Path("run/config.yaml").read_text()


def test_other_pairs_choose_the_best_model_afresh(train, monkeypatch):
    accuracies = iter([0.5, 0.99, 0.9, 0.6, 0.7])
    monkeypatch.setattr(FaceJob, "evaluate", lambda _: {"accuracy/pairs": next(accuracies)})
    flags = "--pairs pairs.txt --verify-every 1 --resume --output run"
    assert train(f"{flags} --steps 2")["best_step"] == 1
    first_best = Path("run/best/model.safetensors").read_bytes()
    pairs = Path("pairs.txt")
    pairs.write_text(pairs.read_text().replace("/1.png", "/2.png"))
    summary = train(f"{flags} --steps 3")
    assert (summary["best_step"], summary["accuracy_best"]) == (3, 0.7)
    assert summary["accuracy_before"] is None
    np.testing.assert_equal(load_model("run/best").weights, load_model("run/last").weights)
    assert Path("run/best-until-step-2/model.safetensors").read_bytes() == first_best

    # With no pairs left, `best` would stand for the run ever after.
    monkeypatch.setattr(FaceJob, "evaluate", lambda _: {})
    train("--resume run --steps 4 --pairs")
    assert not Path("run/best").exists() and load_model("run/best-until-step-3")
