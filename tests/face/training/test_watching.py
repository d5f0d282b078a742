import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.training.footprint import Footprint
from mpsoftmax.face.trunks.store import load_model
from mpsoftmax.run import checkpoints
from mpsoftmax.run.devices import Devices
from tests.face.training.runs import metric_lines
from tests.face.trunks.samples import trained_looking


def size_of(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*.safetensors"))


@pytest.mark.parametrize("flags", ["--framework gluon", "--framework torch --optimizer adamw"])
def test_a_dry_run_foretells_the_steps_and_the_disk(train, monkeypatch, flags):
    flags += " --holdout 2 --epochs 5 --verify-every 1 --embedding-size 256 --output run"
    plan, sizes = train(f"{flags} --steps none --dry-run"), []
    assert not Path("run").exists()
    tidy = checkpoints.Checkpoints._tidy
    monkeypatch.setattr(
        checkpoints.Checkpoints, "_tidy", lambda self: (sizes.append(size_of("run")), tidy(self))
    )
    assert train(f"{flags} --steps none")["steps"] == plan["steps"] == 5
    assert plan["disk_bytes"] == pytest.approx(max(sizes), rel=0.03)


def test_the_heads_memory_is_near_what_the_benchmarks_measured():
    """The peaks in GiB are those of docs/performance.md."""
    for framework, classes, keys, peak in [
        ("torch", 2**20, {}, 4 + 3.38),
        ("torch", 2**20, {"optimizer": "adamw"}, 6 + 3.38),
        ("torch", 2**18, {"batch_size": 4096}, 1 + 2.59),
        ("torch", 2**20, {"sample_rate": 0.1}, 4 + 0.6),
        ("torch", 2**20, {"gradient_samples": 16}, 4 + 1.4),
        ("torch", 16_000_000, {}, 70.1),
        ("torch", 2**20, {"weight_dtype": "bfloat16"}, 4.5),
        ("torch", 36_000_000, {"weight_dtype": "bfloat16"}, 74.6),
        ("gluon", 2**20, {}, 4 + 2.3),
        ("gluon", 2**20, {"precision": "float32"}, 4 + 4.4),
        ("gluon", 2**20, {"precision": "float32", "engine": "native"}, 4 + 6.6),
        ("gluon", 2**20, {"gradient_samples": 16}, 4 + 0.9),
        ("gluon", 2**20, {"sample_rate": 0.1}, 4 + 0.4),
    ]:
        config = FaceConfig(**{"steps": 1, "batch_size": 1024, "precision": "mixed", **keys})
        footprint = Footprint(config, trained_looking(), 3 * classes, 1)
        memory = footprint.memory(Devices(framework, 3, on_gpu=True), capacity=79 * 2**30)
        assert memory.taken / 2**30 == pytest.approx(peak, rel=0.05)


def test_a_disk_that_is_too_small_refuses_the_run_at_its_start(train, refusal, monkeypatch):
    needed = train("--dry-run")["disk_bytes"]
    train("--output first")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed // 2))
    assert "free: choose another --output" in refusal("--output second")
    assert not Path("second").exists()
    train("--output first --overwrite")


@pytest.mark.parametrize("devices", ["--framework gluon --gpus 3", "--framework torch"])
def test_the_log_has_the_accuracy_the_gradients_norm_and_the_memory(train, devices):
    flags = f"{devices} --steps 1 --warmup 0 --weight-decay 0 --batch-size 27"
    train(f"{flags} --lr 0 --output before")
    train(f"{flags} --lr 1 --output after")
    before, after = (load_model(run).weights for run in ("before", "after"))
    step = np.concatenate([(after[name] - before[name]).ravel() for name in before])
    (line,) = metric_lines("after")
    assert line["gradient_norm"] == pytest.approx(np.linalg.norm(step), rel=1e-4)
    assert line["train_accuracy"] < 0.5

    train(f"{devices} --steps 20 --log-every 20 --batch-size 27 --augment off --output run")
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["train_accuracy"] == 1 and 0.05 < last["memory_gib"] < 50
