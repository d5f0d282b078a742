"""`gradient_samples`. Given its draws a gradient is exact, and the draws follow the softmax."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from mpsoftmax.core import draws as core_draws
from mpsoftmax.engines import native
from mpsoftmax.engines.triton.engine import TritonEngine
from mpsoftmax.torch import (
    ArcFace,
    CosFace,
    ShardAdamW,
    ShardedEmbedding,
    ShardedSoftmaxHead,
    ShardSGD,
)
from tests.draws import UNBIASED_BELOW, bias_of, bias_of_draws, crowded_problem, record_draws
from tests.reference import (
    MORE_SETTINGS,
    SETTINGS,
    assert_close,
    combinations,
    dense,
    dense_losses,
    error,
    make_problem,
    own_loss,
)
from tests.torch.harness import DEVICE, ENGINES, backward, make_head, on_device, run

ALL = SETTINGS | MORE_SETTINGS
ARCFACE, SOFT = SETTINGS["arcface"], {"margin": CosFace(0.2, 12)}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("name", "late", "loss"),
    [
        ("arcface", False, None),
        ("arcface-smoothed-ignored", True, None),
        ("bias-smoothed-ignored", False, None),
        ("capped", True, own_loss),
        ("centers-filtered", True, None),
        ("centers-curricular", False, None),
    ],
)
def test_the_loss_is_exact_and_the_gradient_that_of_the_draws(name, late, loss, engine, draws):
    problem = make_problem(9, 150, 16, **ALL[name])
    outcome = run(problem, late, loss, engine=engine, gradient_samples=3, seed=0, **ALL[name])
    assert_close(outcome, dense(problem, loss=loss, drawn=draws[0], **ALL[name]))
    assert error(outcome.weight, dense(problem, loss=loss, **ALL[name]).weight) > 0.01


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(2, 12), st.integers(3, 90), st.integers(1, 40), combinations())
def test_any_sizes_and_options(batch, classes, count, options):
    problem = make_problem(batch, classes, 8, **options)
    with pytest.MonkeyPatch.context() as patch:
        drawn = record_draws(patch.setattr)
        patch.setattr(native.NativeEngine, "block_size", lambda *_: 23)
        outcome = run(problem, engine="native", gradient_samples=count, seed=0, **options)
    assert_close(outcome, dense(problem, drawn=drawn[0], **options))


def repeat_forward(problem, times, **options):
    head = make_head(problem, seed=1, **options)
    for _ in range(times):
        head(on_device(problem.x), on_device(problem.y))


@pytest.mark.parametrize("engine", ENGINES)
def test_the_draws_follow_the_softmax(engine, draws):
    problem = crowded_problem(128)
    repeat_forward(problem, 24, engine=engine, gradient_samples=4, **SOFT)
    assert bias_of_draws(draws, problem, **SOFT) < UNBIASED_BELOW


def test_that_test_fails_a_sampler_that_takes_each_groups_likeliest_class(draws, monkeypatch):
    monkeypatch.setattr(native, "uniform", lambda ops, key, first, count: ops.full((count,), 0.5))
    problem = crowded_problem(128)
    repeat_forward(problem, 24, engine="native", gradient_samples=4, **SOFT)
    assert bias_of_draws(draws, problem, **SOFT) > 2 * UNBIASED_BELOW


def test_the_rows_of_a_batch_draw_many_different_classes(draws):
    """Under a flat softmax all rows get the same candidates, so there must be enough of those."""
    head = ShardedSoftmaxHead(10_000, 8, gradient_samples=64, engine="native", seed=0)
    head(torch.zeros(64, 8), torch.arange(64))
    ((_, picks),) = draws[0]
    assert len(np.unique(picks)) > 1500


def test_the_mean_gradient_is_the_dense_one_though_candidates_are_thinned(monkeypatch):
    monkeypatch.setattr(core_draws, "KEPT_CANDIDATES", 0)
    monkeypatch.setattr(native.NativeEngine, "block_size", lambda *_: 100)
    problem = crowded_problem(384)
    head, found = make_head(problem, engine="native", gradient_samples=4, seed=0, **SOFT), []
    for _ in range(200):
        losses, x_gradient = backward(head, problem)
        found.append([a.cpu().numpy() for a in (x_gradient, head.weight.grad)])
        head.zero_grad()
    exact = dense(problem, **SOFT)
    assert_close(losses, exact.losses)
    for estimates, expected in zip(zip(*found), (exact.x, exact.weight)):
        assert bias_of(estimates, expected) < UNBIASED_BELOW
        assert error(np.mean(estimates, 0), expected) < 0.05


@pytest.mark.parametrize("engine", ENGINES)
def test_masked_classes_are_never_drawn(engine, draws, short_blocks):
    problem = make_problem(5, 20, 8, bias=True)
    problem.y[:], problem.bias[:14], problem.bias[15] = 19, -np.inf, -1e9
    outcome = run(problem, engine=engine, bias=True, gradient_samples=8, seed=0)
    assert set(draws[0][0][1].flat) <= {14, 16, 17, 18}
    assert_close(outcome, dense(problem, drawn=draws[0]))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_row_with_no_other_class_has_no_gradient_for_it(engine):
    head = ShardedSoftmaxHead(1, 4, gradient_samples=2, engine=engine, device=DEVICE)
    x = torch.ones(3, 4, device=DEVICE, requires_grad=True)
    head.scores(x, x.new_zeros(3).long()).others.sum().backward()
    assert not x.grad.any()
    assert not head.weight.grad.any()


OPTIMIZERS = {
    "plain": (ShardSGD, torch.optim.SGD, {}),
    "momentum": (ShardSGD, torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    "adamw": (ShardAdamW, torch.optim.AdamW, {"eps": 0.01}),
}


@pytest.mark.parametrize(
    ("engine", "rule", "name", "tied"),
    [
        ("native", "momentum", "bias", True),
        ("native", "adamw", "arcface", False),
        ("triton", "plain", "bias", False),
        ("triton", "momentum", "arcface", False),
    ],
)
def test_the_optimizer_is_the_dense_one(engine, rule, name, tied, draws):
    """Steps accumulate passes with and without draws, and the run ends exactly."""
    start, (ours, theirs, arguments) = make_problem(5, 60, 16, **ALL[name]), OPTIMIZERS[rule]
    head = make_head(start, engine=engine, seed=0, **ALL[name])
    leaves = [p.detach().cpu().double().requires_grad_() for p in head.parameters()]
    optimizers = [ours(head, lr=0.01, **arguments), theirs(leaves, lr=0.01, **arguments)]
    for step, counts in enumerate([[2], [2, None, 30], [None]]):
        for head.gradient_samples in counts:
            batch = make_problem(5, 60, 16, seed=step + len(draws))
            x, y = torch.tensor(batch.x), torch.tensor(batch.y)
            tokens = ShardedEmbedding(head)(y.to(DEVICE).flip(0)) if tied else 0
            head(x.to(DEVICE) + tokens, y.to(DEVICE), "sum").backward()
            x = x.double() + tied * leaves[0][y.flip(0)]
            dense_losses(x, y, *leaves, margin=head.margin, drawn=draws[-1]).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert [drawn is None for drawn in draws] == [False, False, True, False, True]
    for parameter, leaf, first in zip(head.parameters(), leaves, start[2:4]):
        assert_close(parameter.detach().cpu().numpy() - first, leaf.detach().numpy() - first)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_skipping_the_rows_without_a_gradient_changes_no_bit(dtype, monkeypatch):
    """The operand's copy must follow too, or the next loss would differ."""
    problem, results, listed = make_problem(5, 60, 32, **ARCFACE), [], []
    step = TritonEngine._step_listed_rows
    monkeypatch.setattr(TritonEngine, "_step_listed_rows", lambda *a: listed.append(step(*a)))
    monkeypatch.setattr("mpsoftmax.torch.step.graphs.LAUNCH_BOUND", 0)
    for _ in range(2):
        options = {"engine": "triton", "gradient_samples": 2, "compute_dtype": dtype, "seed": 0}
        head = make_head(problem, **options, **ARCFACE)
        optimizer, seen = ShardSGD(head, lr=0.01), []
        for _ in range(3):
            seen += backward(head, problem)
            optimizer.step()
        results.append([*seen, head.weight])
        monkeypatch.setattr("mpsoftmax.engines.triton.engine.reaches_few_rows", lambda _: False)
    assert len(listed) == 2
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    ("dtype", "weights", "tolerance"),
    [
        ("int8", "float32", 1e-3),
        ("float16", "float32", 1e-4),
        pytest.param("int8", "bfloat16", 1e-3, marks=pytest.mark.gpu),
        pytest.param("bfloat16", "bfloat16", 1e-3, marks=pytest.mark.gpu),
    ],
)
def test_narrow_products_keep_the_loss(dtype, weights, tolerance, tiling, draws):
    problem = make_problem(12, 140, 256, **ARCFACE)
    options = {"compute_dtype": dtype, "weight_dtype": weights, "gradient_samples": 2}
    head = make_head(problem, engine="triton", seed=0, **options, **ARCFACE)
    _optimizer = ShardSGD(head, lr=0.1)
    losses, x_gradient = backward(head, problem)
    expected = dense(problem._replace(weight=head.get_weight()), drawn=draws[0], **ARCFACE)
    assert_close(losses, expected.losses, tolerance)
    assert_close(x_gradient, expected.x, 10 * tolerance)


def test_an_int8_head_is_exact_where_it_does_not_draw():
    problem = make_problem(5, 60, 16, **ARCFACE)
    head = make_head(problem, engine="triton", compute_dtype="int8", gradient_samples=2, **ARCFACE)
    expected = dense(problem, **ARCFACE)
    assert_close(backward(head.eval(), problem)[1], expected.x)
    head.train().gradient_samples = None
    assert_close(backward(head, problem)[1], expected.x)


@pytest.mark.parametrize("fixed_batch", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_seed_gives_the_same_bits_across_resuming_and_checkpointing(
    reentrant, fixed_batch, tmp_path
):
    problem = make_problem(9, 60, 16)
    options = {"gradient_samples": 2, "fixed_batch": fixed_batch}
    head, y = make_head(problem, seed=5, **options), on_device(problem.y)

    def gradient(call):
        call(x := on_device(problem.x, requires_grad=True), y).backward()
        return x.grad

    first = gradient(head)
    head.save(tmp_path)
    twin, resumed = copy.deepcopy(head), make_head(problem, **options)
    resumed.load(tmp_path)
    second = gradient(head)
    assert not torch.equal(first, second)
    assert torch.equal(gradient(resumed), second)
    assert torch.equal(gradient(lambda *a: checkpoint(twin, *a, use_reentrant=reentrant)), second)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("options", [{"gradient_samples": 2}, {"sample_rate": 0.3}])
def test_a_loss_and_scores_in_one_checkpoint_each_keep_their_key(options, reentrant):
    problem = make_problem(6, 60, 16)

    def gradient(run):
        head, y = make_head(problem, seed=5, **options), on_device(problem.y)
        x = on_device(problem.x, requires_grad=True)
        run(lambda x: head(x, y) + head.scores(x, y).others.square().mean(), x).backward()
        return head.weight.grad

    checkpointed = gradient(lambda *arguments: checkpoint(*arguments, use_reentrant=reentrant))
    assert torch.equal(checkpointed, gradient(lambda loss, x: loss(x)))


INT8 = {"compute_dtype": "int8", "gradient_samples": 4, "margin": ArcFace()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gradient_samples": 0}, "gradient_samples must be at least 1, not 0"),
        ({"gradient_samples": 2000}, "at most 1024, not 2000"),
        ({"gradient_samples": 0.5}, "must be an integer, not 0.5"),
        ({"gradient_samples": 4, "sample_rate": 0.5}, "combined with sample_rate=0.5"),
        (INT8 | {"gradient_samples": None}, "needs gradient_samples"),
        (INT8 | {"margin": None}, "margin=None"),
        (INT8 | {"sub_centers": 2}, "sub_centers=2"),
        (INT8 | {"label_smoothing": 0.1}, "label_smoothing"),
        (INT8 | {"engine": "native"}, "engine='native'"),
        (INT8, "needs the Triton engine"),
    ],
)
def test_what_is_not_supported_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ShardedSoftmaxHead(9, 4, **options)(torch.ones(2, 4), torch.tensor([0, 1]))


@pytest.mark.parametrize(
    ("engine", "dtype"), [("native", None), ("triton", None), ("triton", "int8")]
)
def test_a_nan_in_another_class_reaches_the_loss_and_draws_no_bad_class(engine, dtype, draws):
    problem = make_problem(3, 40, 16)
    problem.weight[20, 5] = np.nan
    head = make_head(problem, engine=engine, compute_dtype=dtype, gradient_samples=2, **ARCFACE)
    assert backward(head, problem)[0].isnan().all()
    assert set(draws[0][0][1].flat) <= set(range(40))
