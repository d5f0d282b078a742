import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mpsoftmax import ShardedSoftmaxHead, cli
from mpsoftmax.face.training.recipe import FaceJob
from mpsoftmax.face.trunks.store import load_model
from mpsoftmax.gluon.compat import mx

EXAMPLE = Path(__file__).parents[3] / "examples" / "train_arcface.py"


def metric(summary, name):
    lines = Path(summary["output"], "metrics.jsonl").read_text().splitlines()
    return {row["step"]: row[name] for row in map(json.loads, lines) if name in row}


def losses(summary):
    return list(metric(summary, "loss").values())


def test_the_main_job_learns_the_orl_faces(tmp_path):
    command = [sys.executable, EXAMPLE, "--gpus", "8", "--json", "--framework", "gluon"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    assert (summary["devices"], summary["images"], summary["classes"]) == (8, 300, 30)
    assert summary["loss_last"] < summary["loss_first"] / 2
    assert summary["accuracy"] >= 0.89 > summary["accuracy_before"]
    assert "images/s" in result.stderr
    with Image.open(tmp_path / summary["output"] / "curves.png") as plot:
        assert plot.width > 3 * plot.height  # Three panels.


def test_the_runs_folder(train, capfd):
    summary = train("--gpus 3 --pairs pairs.txt --verify-every 2 --output run")
    run = Path("run")
    assert json.loads((run / "summary.json").read_text()) == summary
    assert losses(summary)[::3] == [summary["loss_first"], summary["loss_last"]]
    accuracies = metric(summary, "accuracy/pairs")
    assert list(accuracies) == [0, 2, 4]
    assert (accuracies[0], accuracies[4]) == (summary["accuracy_before"], summary["accuracy"])

    events = EventAccumulator(str(run / "tensorboard"), {"tensors": 0}).Reload()
    shown = [event.tensor_proto.float_val[0] for event in events.Tensors("loss")]
    assert shown == pytest.approx(losses(summary))

    labels = json.loads((run / "last" / "labels.json").read_text())
    assert labels["classes"] == [f"p{person}" for person in range(9)]
    head = ShardedSoftmaxHead(9, 16, ctx=[mx.cpu(0), mx.cpu(1)], seed=0)
    head.initialize()
    untrained = head.get_weight()
    head.load(run / "last" / "head")
    assert not np.allclose(head.get_weight(), untrained)

    for model, key in (("best", "accuracy_best"), ("last", "accuracy")):
        assert cli.main(["verify", f"run/{model}", "--pairs", "pairs.txt", "--json"]) == 0
        assert json.loads(capfd.readouterr().out)["accuracy"] == summary[key]


def test_the_best_model_stays_when_a_later_one_is_worse(train, monkeypatch):
    scores = iter([0.99, 0.6, 0.8, 0.7])
    monkeypatch.setattr(FaceJob, "evaluate", lambda _: {"accuracy/set": next(scores)})
    summary = train("--steps 3 --verify-every 1 --schedule step --output three")
    assert (summary["best_step"], summary["accuracy_best"], summary["accuracy"]) == (2, 0.8, 0.7)
    monkeypatch.setattr(FaceJob, "evaluate", lambda _: {})
    train("--steps 2 --schedule step --output two")
    weights = [load_model(f).weights["fc.weight"] for f in ("two/last", "three/best", "three/last")]
    assert np.array_equal(weights[0], weights[1]) and not np.array_equal(weights[1], weights[2])


def test_the_resolved_config_repeats_the_run(train, capfd):
    first = train("--gpus 2 --seed 7 --output first")
    assert cli.main(["train", "--config", "first/config.yaml", "--output", "again", "--json"]) == 0
    assert losses(json.loads(capfd.readouterr().out)) == losses(first)
    assert losses(train("--gpus 2 --seed 8")) != losses(first)


def test_gluon_contexts_and_torch_ranks_give_the_same_losses(train):
    flags = "--gpus 2 --accumulate 2 --clip-norm 5 --schedule step --lr 0.01"
    expected = losses(train(f"{flags} --framework gluon"))
    assert losses(train(f"{flags} --framework torch")) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "flags",
    [
        "--loss cosface --margin 0.35 --scale 30",
        "--loss combined --margin 1 0.3 0.2",
        "--loss adaface",
        "--loss softmax",
        "--loss magface --margin 0.3 0.6 --magface-lengths 2 8 --sub-centers 2",
        "--loss curricularface",
    ],
)
def test_each_loss_is_the_same_in_both_frameworks(train, flags):
    flags += " --schedule step --lr 0.001"
    gluon, torch = (losses(train(f"{flags} --framework {name}")) for name in ("gluon", "torch"))
    assert gluon == pytest.approx(torch, rel=1e-4)


def test_fine_tuning_starts_from_the_trained_trunk_in_the_other_framework(train):
    train("--framework gluon --output first")
    train("--framework torch --init first --embedding-size 64 --lr 0 --output second")
    first, second = load_model("first"), load_model("second")
    assert np.array_equal(first.weights["fc.weight"], second.weights["fc.weight"])
    assert yaml.safe_load(Path("second/config.yaml").read_text())["embedding_size"] == 16


@pytest.mark.parametrize("batch_size", [24, 26, 64])
def test_odd_batches_on_eight_contexts(train, batch_size):
    """Of 27 images, 24 and 26 leave fewer than one a device; 26 is uneven; 64 is too many."""
    summary = train(f"--gpus 8 --batch-size {batch_size} --epochs 3 --steps none")
    assert summary["steps"] == 3 and all(map(math.isfinite, losses(summary)))


def test_damaged_images_are_counted_and_too_many_stop_the_run(train, refusal, faces):
    (faces / "p3" / "1.png").write_bytes(b"\x89PNG broken")
    assert train("--batch-size 27")["damaged_images"] == 1
    assert "1.png" in refusal("--batch-size 27 --max-damaged 0")


def test_an_existing_run_is_kept_until_a_sound_one_replaces_it(train, refusal):
    train("--output run")
    before = Path("run/metrics.jsonl").read_text()
    assert "already holds a run" in refusal("--output run")
    assert "missing.txt" in refusal("--output run --overwrite --pairs missing.txt")
    assert Path("run/metrics.jsonl").read_text() == before
    assert len(losses(train("--output run --overwrite --steps 2"))) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--no-cpu --gpus 256", "needs 256 GPUs"),
        ("--pairs pairs.txt --pair-images faces/p0", "give their folder with --pair-images"),
        ("--gpus 8", "batch_size is 12, but BatchNorm needs 2 images on each of the 8"),
        ("--gpus 10 --batch-size 20", "9 classes"),
        ("--data nowhere", "nowhere does not exist"),
        ("--loss combined --margin 0.5", "combined takes [m1, m2, m3]"),
        ("--loss magface --margin 0.5", "takes [smallest, largest]; --margin none"),
        ("--magface-regularizer 0", "magface_regularizer is set, but loss is arcface"),
        ("--loss softmax --sub-centers 2", "sub_centers=2 works on cosines"),
        ("--loss curricularface --interclass-threshold 0.4", "cannot be combined"),
        ("--precision bfloat16 --framework gluon", "cannot train a bfloat16 trunk"),
        ("--framework torch --gpus 2 --pairs missing.txt", "missing.txt is neither here nor in"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(refusal, flags, message):
    assert message in refusal(flags)
    assert not Path("runs").exists()
