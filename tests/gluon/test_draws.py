"""`gradient_samples` and several labels a row, over uneven shards."""

import numpy as np
import pytest

from mpsoftmax import CosFace
from tests.draws import UNBIASED_BELOW, bias_of_draws, crowded_problem
from tests.gluon.harness import ShardedSoftmaxHead, backward, cpus, make_head, mx, run, split
from tests.reference import (
    MORE_SETTINGS,
    SETTINGS,
    assert_close,
    dense,
    loss_of_several,
    make_problem,
    with_labels,
)

ALL = SETTINGS | MORE_SETTINGS


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        ("arcface", "triton"),
        ("bias-smoothed-ignored", "native"),
        ("capped", "native"),
        ("centers-filtered", "native"),
        ("centers-curricular", "native"),
    ],
)
def test_the_loss_is_exact_and_the_gradient_that_of_the_draws(name, engine, draws):
    problem = make_problem(9, 100, 16, **ALL[name])
    outcome = run(problem, 3, [3, 1, 5], engine=engine, gradient_samples=2, seed=0, **ALL[name])
    assert_close(outcome, dense(problem, drawn=draws[0], **ALL[name]))


def test_the_draws_follow_the_softmax(draws):
    problem, ctx, margin = crowded_problem(384), cpus(3), CosFace(0.2, 12)
    head = make_head(problem, ctx, gradient_samples=4, margin=margin, seed=0)
    for _ in range(24):
        backward(head, problem, ctx)
    assert bias_of_draws(draws, problem, margin=margin) < UNBIASED_BELOW


def test_a_resumed_head_draws_the_same_and_can_end_exactly(tmp_path):
    problem, ctx = make_problem(9, 60, 16), cpus(2)
    head, resumed = (make_head(problem, ctx, gradient_samples=2, seed=seed) for seed in (0, None))
    first = backward(head, problem, ctx)[1]
    head.save(tmp_path)
    resumed.load(tmp_path)
    second = backward(head, problem, ctx)[1]
    assert (first != second).any()
    np.testing.assert_array_equal(backward(resumed, problem, ctx)[1], second)
    head.gradient_samples = None
    assert_close(backward(head, problem, ctx)[1], dense(problem).x)


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("arcface-smoothed-ignored", {}),
        ("arcface", {"engine": "triton"}),
        ("capped", {"sample_rate": 0.6}),
        ("centers-filtered", {"gradient_samples": 3}),
    ],
    ids=["exact", "triton", "sampled", "drawn"],
)
def test_any_loss_of_several_labels_has_the_dense_gradients(name, own, samples, draws):
    options, shards = ALL[name], 3 if "engine" not in own else 2
    problem = with_labels(make_problem(9, 99, 16, **options), 3, **options)
    outcome = run(problem, shards, None, loss_of_several, seed=0, **own, **options)
    chosen = {"rows": np.concatenate(samples) if samples else None, "drawn": draws[0]}
    expected = dense(problem, loss=loss_of_several, shards=shards, **chosen, **options)
    assert_close(outcome, expected)


def test_the_targets_have_the_labels_shape():
    problem, ctx = with_labels(make_problem(6, 20, 4), 5), cpus(2)
    xs, ys = (split(a.reshape(3, 2, -1), ctx, [3, 0]) for a in problem[:2])
    shapes = [[a.shape for a in scores] for scores in make_head(problem, ctx).scores(xs, ys)]
    assert shapes == [[(3, 2, 5), (3, 2), (3, 2)], [(0, 2, 5), (0, 2), (0, 2)]]
    with pytest.raises(ValueError, match=r"same number of labels a row, not \[5, 2\]"):
        make_head(problem, ctx).scores(xs, [ys[0], np.zeros((0, 2, 2))])


def test_what_is_not_supported_is_named():
    with pytest.raises(ValueError, match="compute_dtype='int8' needs engine='triton'"):
        ShardedSoftmaxHead(9, 4, margin=CosFace(), gradient_samples=2, compute_dtype="int8")
    with pytest.raises(ValueError, match="Symbol form does not support gradient_samples"):
        ShardedSoftmaxHead(9, 4, gradient_samples=2).symbol(mx.sym.var("x"), mx.sym.var("y"))
