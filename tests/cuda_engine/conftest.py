"""These tests use MXNet's GPUs if there are any, and otherwise run the same kernels on the CPU."""

import os

import pytest

# TF32 would hide errors below 1e-3. cuBLAS reads this once.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")


@pytest.fixture(autouse=True)
def devices(monkeypatch):
    """Gives that many contexts, or as many as there are GPUs. `harness.run` uses it too."""
    from tests.cuda_engine import emulation
    from tests.gluon import harness

    mx = harness.mx
    if present := mx.context.num_gpus():
        monkeypatch.setattr(harness, "cpus", lambda n: [mx.gpu(i) for i in range(min(n, present))])
    else:
        emulation.install(monkeypatch)
    return harness.cpus


@pytest.fixture
def short_blocks(monkeypatch):
    """Makes the engine take 16 classes at a time."""
    monkeypatch.setattr("mpsoftmax.engines.cuda.blocks.CLASS_MULTIPLE", 16)
    monkeypatch.setattr("mpsoftmax.engines.cuda.blocks.WORKSPACE_BYTES", 0)
