"""What would break on GPU contexts, on CPU contexts that take the GPU's code paths."""

from collections import Counter

import numpy as np
import pytest

from tests.gluon.harness import (
    ShardedSoftmaxHead,
    ShardedTrainer,
    cpus,
    joined,
    make_head,
    mx,
    run,
    split,
)
from tests.reference import SETTINGS, assert_close, dense, make_problem

ARCFACE = SETTINGS["arcface"]


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr("mpsoftmax.gluon.ndarray_ops.is_gpu", lambda _: True)


def test_the_guard_fails_what_a_gpu_would():
    with pytest.raises(AssertionError, match="mixes contexts"):
        mx.nd.ones(1, mx.cpu(0)) + mx.nd.ones(1, mx.cpu(1))
    with pytest.raises(AssertionError, match="has no GPU version"):
        mx.nd.contrib.getnnz(mx.nd.ones((1, 1)))


@pytest.mark.parametrize("name", SETTINGS)
def test_matches_dense(name, short_blocks):
    problem = make_problem(13, 50, 16, **SETTINGS[name])
    assert_close(run(problem, 3, **SETTINGS[name]), dense(problem, **SETTINGS[name]))


def step(head, trainer, xs, ys):
    with mx.autograd.record():
        losses = head(xs, ys)
    mx.autograd.backward(losses)
    trainer.allreduce_grads()
    trainer.clip_grad_norm(1.0)
    trainer.update(1)
    return losses


@pytest.mark.parametrize("options", [{}, {"sample_rate": 0.2}, {"memory_budget": 0}], ids=str)
def test_one_wait_per_step(options, monkeypatch):
    problem, ctx, waits = make_problem(16, 99, 8), cpus(4), []
    head = make_head(problem, ctx, seed=0, **ARCFACE, **options)
    trainer, batch = (
        ShardedTrainer(head, "sgd", {"momentum": 0.9}),
        [split(a, ctx) for a in problem[:2]],
    )
    blocking = ("SyncCopyToCPU", "SyncCopyFromCPU", "WaitToRead", "WaitToWrite", "WaitAll")
    for name in (f"MXNDArray{call}" for call in blocking):
        stock = getattr(mx.base._LIB, name)
        monkeypatch.setattr(
            mx.base._LIB, name, lambda *a, n=name, f=stock: waits.append(n) or f(*a)
        )
    for _ in range(2):
        step(head, trainer, *batch)
    assert waits == ["MXNDArraySyncCopyToCPU"] * 2


@pytest.mark.parametrize("budget", [None, 0])
def test_under_a_thousand_operators_per_device_at_three_million_classes(
    budget, operators, monkeypatch
):
    """The blocks are those of a batch of 1024 or a width of 1024, though the arrays are thin."""
    from mpsoftmax.gluon.ndarray_ops import NDArrayOps

    stock = NDArrayOps.block_size
    monkeypatch.setattr(NDArrayOps, "block_size", lambda ops, *_: stock(ops, 1024, 512))
    ctx = cpus(8)
    head = ShardedSoftmaxHead(3_000_000, 2, ctx, memory_budget=budget, **ARCFACE)
    head.initialize()
    trainer = ShardedTrainer(head, "sgd", {"momentum": 0.9})
    # Every block has a label, and so all the operators that a large batch would need.
    labels = np.repeat(np.arange(24) * 125_000 + 20_000, 2)
    batch = split(np.ones((48, 2), "float32"), ctx), split(labels, ctx)
    operators.clear()
    assert np.isfinite(joined(step(head, trainer, *batch))).all()
    counts = Counter(context for _, context in operators)
    assert 100 < min(counts.values()) <= max(counts.values()) < 1000
