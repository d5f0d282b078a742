import importlib.util
import os

import numpy as np
import pytest

HAS_MXNET = importlib.util.find_spec("mxnet") is not None
HAS_CUDA = False
if importlib.util.find_spec("torch") is not None:
    import torch

    HAS_CUDA = torch.cuda.is_available()
if not HAS_CUDA:
    # Triton reads this when it is imported.
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_CUDA:
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def operators(monkeypatch):
    """Runs every test under the GPU guard, and lists the (operator, context) pairs that it ran."""
    if not HAS_MXNET:
        return []
    from tests import gpu_guard

    return gpu_guard.install(monkeypatch)


@pytest.fixture
def short_blocks(monkeypatch):
    """Makes every engine take 7 classes at a time."""
    monkeypatch.setattr("mpsoftmax.engines.native.NativeEngine.block_size", lambda *_: 7)
    monkeypatch.setattr("mpsoftmax.engines.triton.engine.TritonEngine.block_size", lambda *_: 7)


@pytest.fixture(params=["hopper", "portable"])
def tiling(request, monkeypatch):
    """Makes the Triton engine's 16-bit products take the tiling of each kind of card."""
    from mpsoftmax.engines.triton import scan_tiles

    hopper = request.param == "hopper"
    if hopper and HAS_CUDA and not scan_tiles.has_hopper_features(torch.device("cuda")):
        pytest.skip("needs a Hopper card")
    monkeypatch.setattr(scan_tiles, "has_hopper_features", lambda _: hopper)


@pytest.fixture
def draws(monkeypatch):
    """For each call, what the dense model takes as `drawn`."""
    from tests.draws import record_draws

    return record_draws(monkeypatch.setattr)


@pytest.fixture
def samples(monkeypatch):
    """The classes that each shard samples, in the order drawn."""
    from mpsoftmax.engines import blockwise

    drawn, draw = [], blockwise.draw_sample

    def record(ops, targets, classes, *rest):
        sample = draw(ops, targets, classes, *rest)
        drawn.append(np.unique(sample.rows.tolist()) + classes.start)
        return sample

    monkeypatch.setattr(blockwise, "draw_sample", record)
    # A CUDA graph would replay the sampler without calling it.
    monkeypatch.setattr("mpsoftmax.torch.step.graphs.LAUNCH_BOUND", 0)
    return drawn
