"""What would break on GPU contexts, on CPU contexts that take the GPU's code paths."""

import math
import sys
from collections import Counter

import numpy as np
import pytest

from mpsoftmax.gluon.ndarray_ops import NDArrayOps
from tests import gpu_guard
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
    """Replaces `is_gpu` in every module, since each that imports it has a name of its own."""
    for name, module in list(sys.modules.items()):
        if name.startswith("mpsoftmax.") and "is_gpu" in vars(module):
            monkeypatch.setattr(module, "is_gpu", lambda _: True)


def test_these_tests_take_none_of_the_hosts_shortcuts(operators):
    head = make_head(make_problem(4, 10, 4), cpus(2), **ARCFACE)
    head.predict(split(np.ones((4, 4), "float32"), cpus(2)))
    assert "L2Normalization" not in {name for name, _ in operators}
    assert all(holder.shard.ops.pools_memory for holder in head._store.holders)


def test_the_guard_fails_what_a_gpu_would():
    with pytest.raises(AssertionError, match="mixes contexts"):
        mx.nd.ones(1, mx.cpu(0)) + mx.nd.ones(1, mx.cpu(1))
    with pytest.raises(AssertionError, match="has no GPU version"):
        mx.nd.contrib.getnnz(mx.nd.ones((1, 1)))


@pytest.mark.parametrize(
    ("operator", "shape"),
    [("topk", (76_000, 1024)), ("exp", (2**31 - 2**23,)), ("concat", (2**25 - 2**22, 65))],
)
def test_the_guard_fails_arrays_too_large_for_a_gpu(operator, shape):
    untouched = mx.nd.empty(shape, dtype="uint8")
    with pytest.raises(AssertionError, match="on a GPU cannot take the shape"):
        getattr(mx.nd, operator)(untouched)


@pytest.mark.parametrize("k", [1, 7, 50])
def test_predict_gives_topk_no_more_than_it_can_take(k, monkeypatch):
    monkeypatch.setattr("mpsoftmax.gluon.ndarray_ops.TOP_K_ELEMENTS", 200)
    monkeypatch.setattr(gpu_guard, "SORT_LIMIT", 200)
    problem, ctx = make_problem(13, 50, 16), cpus(2)
    classes, scores = make_head(problem, ctx).predict(split(problem.x, ctx), k)
    logits = problem.x.astype("float64") @ problem.weight.T
    assert np.array_equal(joined(classes), np.argsort(-logits)[:, :k])
    assert_close(joined(scores), -np.sort(-logits)[:, :k])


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


@pytest.mark.parametrize("skip_nonfinite", [False, True])
@pytest.mark.parametrize("options", [{}, {"sample_rate": 0.2}, {"memory_budget": 0}], ids=str)
def test_a_step_waits_once_and_once_more_to_skip_nonfinite(options, skip_nonfinite, monkeypatch):
    problem, ctx, waits = make_problem(16, 99, 8), cpus(4), []
    head = make_head(problem, ctx, seed=0, **ARCFACE, **options)
    trainer = ShardedTrainer(head, "sgd", {"momentum": 0.9}, skip_nonfinite=skip_nonfinite)
    batch = [split(a, ctx) for a in problem[:2]]
    blocking = ("SyncCopyToCPU", "SyncCopyFromCPU", "WaitToRead", "WaitToWrite", "WaitAll")
    for name in (f"MXNDArray{call}" for call in blocking):
        stock = getattr(mx.base._LIB, name)
        monkeypatch.setattr(
            mx.base._LIB, name, lambda *a, n=name, f=stock: waits.append(n) or f(*a)
        )
    for _ in range(2):
        step(head, trainer, *batch)
    assert waits == ["MXNDArraySyncCopyToCPU"] * 2 * (1 + skip_nonfinite)


@pytest.mark.parametrize("budget", [None, 0])
def test_under_a_thousand_operators_per_device_at_three_million_classes(
    budget, operators, monkeypatch
):
    """The blocks are those of a batch of 1024 or a width of 1024, though the arrays are thin."""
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


@pytest.mark.parametrize("width", [6, 7, 16])
def test_put_cuts_rows_into_runs_and_leaves_the_others(width):
    values = np.random.default_rng(0).standard_normal((9, width), np.float32)
    out, rows = mx.nd.zeros((9, width)), np.array([7, 0, 8, 3])
    NDArrayOps(mx.cpu()).put(out, rows, mx.nd.array(values[rows]))
    np.testing.assert_array_equal(out.asnumpy(), values * np.isin(range(9), rows)[:, None])


def test_an_earlier_underflow_does_not_upset_mxnets_parsing():
    """It leaves `errno` set, and MXNet then refuses "inf" as an operator's argument."""
    problem, options = make_problem(4, 9, 8), SETTINGS["adaface"]
    head, batch = make_head(problem, cpus(1), **options), [mx.nd.array(a) for a in problem[:2]]
    with mx.autograd.train_mode():
        assert math.exp(-1000) == 0
        losses = head(*batch)
    assert_close(losses.asnumpy(), dense(problem, **options).losses)
