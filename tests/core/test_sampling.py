import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mpsoftmax.core.matrix import SamplingState
from mpsoftmax.core.sampling import draw_sample
from mpsoftmax.engines.tensor_ops import TensorOps

OPS = TensorOps(torch.device("cpu"))


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    data=st.data(), size=st.integers(1, 60), rate=st.floats(0.01, 0.99), key=st.integers(0, 2**56)
)
def test_keeps_every_positive_and_fills_the_quota(data, size, rate, key):
    targets = torch.tensor(data.draw(st.lists(st.integers(-1, size - 1), min_size=1, max_size=30)))
    sample = draw_sample(OPS, targets, range(5, 5 + size), rate, key)
    live = sample.rows if sample.in_use is None else sample.rows[sample.in_use > 0]
    owned = targets >= 0
    assert len(live) == len(live.unique()) == max(1, int(rate * size), len(targets[owned].unique()))
    assert set(sample.rows.tolist()) == set(live.tolist()) <= set(range(size))
    assert torch.equal(live[sample.targets[owned]], targets[owned])
    assert (sample.targets[~owned] == -1).all()


def test_negatives_are_equally_likely():
    state, counts, targets = SamplingState(0), np.zeros(53), torch.tensor([0, 7, 7, -1, 52])
    for _ in range(2000):
        counts[draw_sample(OPS, targets, range(53), 0.25, state.next_key()).rows] += 1
    assert counts[[0, 7, 52]].tolist() == [2000] * 3
    # 10 of 50, within 4.5 standard deviations.
    assert np.delete(counts, [0, 7, 52]) == pytest.approx(400, abs=80)


def test_the_cost_follows_the_sample():
    sample = draw_sample(OPS, torch.tensor([10**12 - 1]), range(10**12), 1e-9, 0)
    assert len(sample.rows.unique()) == 1000
