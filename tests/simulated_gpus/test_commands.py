"""The commands, on eight GPUs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from mpsoftmax import cli
from tests.simulated_gpus.harness import mx

EVERY_GPU = set(range(8))


def trunk_with_dropout(embedding_size):
    nn = mx.gluon.nn
    trunk = nn.HybridSequential()
    trunk.add(nn.Conv2D(4, 3), nn.BatchNorm(), nn.PReLU(), nn.Dropout(0.4))
    trunk.add(nn.Dense(embedding_size))
    return trunk


@pytest.fixture
def job(tmp_path, monkeypatch, capfd):
    """Runs a training command in a new folder, and returns its summary."""
    monkeypatch.chdir(tmp_path)

    def job(command):
        status = cli.main([*command.split(), "--gpus", "8", "--output", "run", "--json"])
        printed = capfd.readouterr()
        assert status == 0, printed.err
        summary = json.loads(printed.out)
        assert (summary["device_type"], summary["devices"]) == ("gpu", 8)
        return summary

    return job


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--sample-rate 0.5",
        "--loss adaface --accumulate 2 --clip-norm 5",
        "--loss softmax --optimizer adamw --deterministic",
        "--trunk iresnet18 --precision mixed",
        "--trunk mobilefacenet --precision mixed",
        "--trunk tests.simulated_gpus.test_commands:trunk_with_dropout --precision mixed",
    ],
)
def test_the_face_job_trains_and_resumes(flags, job, calls, monkeypatch):
    # `--deterministic` sets these.
    monkeypatch.setenv("MXNET_CUDNN_AUTOTUNE_DEFAULT", "1")
    monkeypatch.setenv("MXNET_ENFORCE_DETERMINISM", "0")
    assert job(f"train --steps 2 {flags}")["steps"] == 2
    assert not calls.of("dropout"), "--seed does not reach cuDNN's dropout"
    calls.clear()  # The first step's training accuracy is in float32.
    assert job(f"train --steps 3 --resume {flags}")["steps"] == 3
    assert set(calls.per_device("product")) == EVERY_GPU
    halves = {call.device for call in calls.of("product") if call.type == "float16"}
    assert halves == (EVERY_GPU if "mixed" in flags else set())
    # The first GPU also verifies, in float32.
    types = {call.type for call in calls.of("product") if call.device > 0}
    assert len(types) == 1, "the head's type is the trunk's"


def test_a_trained_model_embeds_on_a_gpu(job, calls):
    job("train --steps 1")
    calls.clear()
    faces = Path(__file__).parents[1] / "fixtures/v1/faces"
    assert cli.main(["embed", "run", "--data", str(faces), "--output", "embeddings"]) == 0
    assert set(calls.per_device("product")) == {0}


def test_the_float16_loss_scale_grows_and_is_resumed(job, monkeypatch, tmp_path):
    monkeypatch.setattr("mpsoftmax.run.loss_scale.GROWTH_STEPS", 1)
    job("train --steps 2 --precision mixed")
    job("train --steps 3 --resume")
    saved = json.loads((tmp_path / "run/checkpoints/step-000000003/trunk.json").read_text())
    assert saved["values"]["loss_scale"]["factor"] == 2**3


@pytest.mark.parametrize("flags", ["", "--no-tied --sample-rate 0.5 --precision mixed"])
def test_the_language_model_leaves_no_dropout_to_cudnn(flags, job, calls, tmp_path):
    """`--seed` could not reach it there."""
    for split in ("train", "valid", "test"):
        (tmp_path / f"{split}.txt").write_text(" ".join(f"w{n % 40}" for n in range(400)))
    model = f"--layers 2 --dropout 0.5 --batch-size 8 {flags}"
    assert job(f"train-lm --data . --steps 2 {model}")["steps"] == 2
    assert job("train-lm --steps 3 --resume")["steps"] == 3
    assert set(calls.per_device("product")) == EVERY_GPU
    assert ("float16" in {call.type for call in calls.of("product")}) == ("mixed" in flags)
    assert not calls.of("dropout")


def test_check_reports_every_case_and_fails_kernels_that_do_nothing(calls):
    # In a process of its own, since cuBLAS reads its environment only once.
    command = [sys.executable, "-m", "mpsoftmax", "check", "--gpus", "8"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in result.stderr
    assert "gluon on 8 GPU contexts" in result.stdout and "(Symbol)" in result.stdout
    assert result.returncode == 1 and result.stdout.count("FAILED") == 18
    assert "  ok" not in result.stdout
    assert {call.type for call in calls.of("product")} == {"float32", "float16"}
