"""Real processes, each of which checks its results against the dense float64 model."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mpsoftmax.torch import ShardedSoftmaxHead
from tests.torch.ranks import environment_of


@pytest.mark.parametrize(
    ("size", "backend", "engine"),
    [
        (1, "gloo", "native"),
        (2, "gloo", "triton"),
        (3, "gloo", "native"),
        pytest.param(8, "gloo", "native", marks=pytest.mark.slow),
        pytest.param(1, "nccl", "triton", marks=pytest.mark.gpu),
        pytest.param(3, "nccl", "triton", marks=pytest.mark.gpu),
    ],
)
def test_ranks(size, backend, engine, tmp_path):
    given, reloaded = ShardedSoftmaxHead(29, 16, seed=4), ShardedSoftmaxHead(29, 16, seed=3)
    given.save(tmp_path / "given")
    np.save(tmp_path / "seed3.npy", reloaded.get_weight())
    worker = [sys.executable, "-m", "tests.torch.ranks_worker"]
    processes = [
        subprocess.Popen(
            [*worker, str(rank), str(size), backend, engine, tmp_path],
            cwd=Path(__file__).parents[2],
            env=os.environ | environment_of(rank, backend) if backend == "nccl" else None,
        )
        for rank in range(size)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0] * size
    finally:
        for process in processes:
            process.kill()
    reloaded.load(tmp_path / "saved")
    np.testing.assert_array_equal(reloaded.get_weight(), given.get_weight())
