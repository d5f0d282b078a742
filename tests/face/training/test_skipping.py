import json
from pathlib import Path

import numpy as np
import pytest

from mpsoftmax import cli
from mpsoftmax.face.data import Batch
from mpsoftmax.face.training.recipe import FaceJob
from mpsoftmax.run import checkpoints
from tests.face.training import runs

DEVICES = ["--framework gluon --gpus 2", "--framework torch"]


@pytest.fixture
def spoiled(monkeypatch):
    """The steps in this set get a NaN pixel."""
    steps, plain = set(), FaceJob.batches

    def batches(self, start):
        for step, (*rest, (images, labels)) in enumerate(plain(self, start), start + 1):
            if step in steps:
                images = images.astype(np.float32)
                images[-1, 0, 0] = np.nan
            yield [*rest, Batch(images, labels)]

    monkeypatch.setattr(FaceJob, "batches", batches)
    return steps


@pytest.mark.parametrize("devices", DEVICES)
def test_a_bad_step_is_named_and_changes_nothing(tiny, spoiled, capfd, devices):
    spoiled.update({1, 4, 5})
    flags = f"{devices} --loss adaface --accumulate 2 --clip-norm 5 --schedule step --output run"
    assert cli.main([*tiny, *flags.split(), "--steps", "3"]) == 0
    assert cli.main([*tiny, "--resume", "run", "--steps", "5"]) == 0
    before, after = map(runs.stored_arrays, checkpoints.stored(Path("run")))
    np.testing.assert_equal(after, before)
    assert all(np.isfinite(array).all() for array in after.values())

    printed = capfd.readouterr()
    assert json.loads(printed.out.splitlines()[-1])["skipped_steps"] == 3
    causes = {row["step"]: row["skipped"] for row in runs.metric_lines("run") if "skipped" in row}
    assert list(causes) == [1, 4, 5] and len(runs.losses("run")) == 2
    assert f"Step 4 skipped: not finite in {causes[4]}" in printed.err
    assert ("the gradient of" if "gluon" in devices else "the statistics of Trunk.") in causes[4]


@pytest.mark.parametrize("devices", DEVICES)
def test_too_many_in_a_row_stop_the_run_at_its_last_good_checkpoint(
    train, refusal, spoiled, devices
):
    spoiled.update({2, 3, 6, 7, 8})
    line = refusal(
        f"{devices} --steps 20 --log-every 20 --verify-every 2 --max-skipped 3 --output run"
    )
    assert "steps 6 to 8 were all skipped" in line and "goes on from step-000000004" in line
    assert runs.steps_kept("run") == [4]
    spoiled.clear()
    assert train("--resume run --steps 6")["skipped_steps"] == 2


def test_a_run_with_no_good_step_saves_no_model(refusal, spoiled):
    spoiled.update(range(5))
    assert "every step of the run was skipped" in refusal("--output run")
    assert not Path("run/last").exists()
