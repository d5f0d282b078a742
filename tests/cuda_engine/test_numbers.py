"""The CUDA engine's results, against the dense float64 model."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mpsoftmax.core.sampling import draw_sample, local_rows
from tests.gluon.harness import backward, joined, make_head, mx, run, split
from tests.gluon.test_ranking import check_ranking
from tests.reference import (
    MORE_SETTINGS,
    SETTINGS,
    Outcome,
    assert_close,
    dense,
    dense_scores,
    error,
    make_problem,
)

ARCFACE, BIAS = SETTINGS["arcface"], SETTINGS["bias"]
COVERED = SETTINGS | MORE_SETTINGS
# Each of these needs kernels of its own, which take the C++ compiler a second.
_SLOW = {"caller-normalised", "plain", "filtered", "capped", "arcface-smoothed-ignored", "magface"}
_SLOW |= {"centers-filtered", "centers-curricular"}
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name in _SLOW)) for name in COVERED]
property_test = settings(
    max_examples=12,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.mark.parametrize("name", NAMES)
def test_matches_dense(name, short_blocks):
    options = COVERED[name]
    problem = make_problem(13, 70, 16, **options)
    assert_close(run(problem, 2, engine="cuda", **options), dense(problem, **options))


@property_test
@given(st.integers(1, 40), st.integers(3, 90), st.integers(1, 3), st.sampled_from([None, 0]))
def test_any_sizes(short_blocks, batch, classes, shards, budget):
    problem = make_problem(batch, classes, 16, **BIAS)
    found = run(problem, shards, engine="cuda", memory_budget=budget, **BIAS)
    assert_close(found, dense(problem, **BIAS))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "width"), [("arcface", 3), ("bias", 37), ("arcface", 132)])
def test_widths_that_need_padding_or_several_rounds_of_a_warp(name, width):
    problem = make_problem(5, 40, width, **SETTINGS[name])
    assert_close(run(problem, 1, engine="cuda", **SETTINGS[name]), dense(problem, **SETTINGS[name]))


def test_rows_of_several_warps_and_a_batch_of_several_rounds(monkeypatch):
    monkeypatch.setattr("mpsoftmax.engines.cuda.gradient._MOST_WEIGHING_BLOCKS", 1)
    problem = make_problem(11, 2100, 16)
    assert_close(run(problem, 1, engine="cuda", **ARCFACE), dense(problem, **ARCFACE))


def test_a_single_class_has_no_loss():
    found = run(make_problem(3, 1, 16), 1, engine="cuda", **ARCFACE)
    assert not any(part.any() for part in found[:3])


def test_plain_logits_of_ten_thousand(short_blocks):
    problem = make_problem(9, 40, 16, **BIAS)
    problem = problem._replace(x=problem.x * 1000)
    assert_close(run(problem, 2, engine="cuda", **BIAS), dense(problem, **BIAS), 1e-3)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_budget_and_repetition_do_not_change_a_bit(dtype, short_blocks):
    problem = make_problem(13, 70, 16)
    first, *others = (
        run(problem, 2, engine="cuda", compute_dtype=dtype, memory_budget=budget, **ARCFACE)
        for budget in (None, None, 0, 1000)
    )
    for other in others:
        np.testing.assert_equal(tuple(other), tuple(first))


@pytest.mark.parametrize(
    "name",
    [
        "arcface",
        pytest.param("bias-smoothed-ignored", marks=pytest.mark.slow),
        pytest.param("curricular", marks=pytest.mark.slow),
        pytest.param("centers", marks=pytest.mark.slow),
    ],
)
def test_float16_has_at_most_twice_a_plain_float16_heads_error(name, short_blocks):
    options = COVERED[name]
    problem = make_problem(32, 150, 16, **options)
    exact, plain = dense(problem, **options), dense(problem, dtype=torch.float16, **options)
    found = run(problem, 2, engine="cuda", compute_dtype="float16", **options)
    assert error(found.x, exact.x) > 1e-5, "the products were not float16"
    for ours, theirs, expected in zip(found, plain, exact):
        assert expected is None or error(ours, expected) < 2 * error(theirs, expected)


@pytest.mark.parametrize("factor", [2.0**-24, 2.0**24])
def test_float16_needs_no_loss_scale_and_survives_any(factor):
    problem = make_problem(32, 150, 16)
    problem = problem._replace(upstream=problem.upstream * np.float32(factor))
    found = run(problem, 1, engine="cuda", compute_dtype="float16", **ARCFACE)
    assert_close(found, dense(problem, **ARCFACE), 1e-2)


def test_float16_does_not_overflow_when_all_classes_and_all_rows_agree():
    problem = make_problem(64, 600, 16)
    rng, direction = np.random.default_rng(1), np.eye(16, dtype="float32")[0]
    x, weight = (direction + rng.normal(0, 0.02, (n, 16)).astype("float32") for n in (64, 600))
    problem = problem._replace(x=x, weight=weight)
    found = run(problem, 1, engine="cuda", compute_dtype="float16", **ARCFACE)
    assert_close(found, dense(problem, **ARCFACE), 2e-2)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_weight_reaches_every_loss(bad, devices):
    problem = make_problem(5, 40, 16)
    head = make_head(problem, devices(1), engine="cuda", **ARCFACE)
    head.collect_params()[f"{head.prefix}shard0_weight"].data()[17, 3:4] = mx.nd.array([bad])
    assert np.isnan(backward(head, problem, devices(1))[0]).all()


def test_scores(devices, short_blocks):
    problem, ctx = make_problem(13, 70, 16), devices(2)
    head = make_head(problem, ctx, engine="cuda", **ARCFACE)
    found = head.scores(split(problem.x, ctx), split(problem.y, ctx))
    arrays = (torch.tensor(a) for a in (problem.x.astype("f8"), problem.y, problem.weight))
    x, y, weight = arrays
    for parts, expected in zip(zip(*found), dense_scores(x, y, weight.double(), **ARCFACE)):
        assert_close(joined(parts), expected)

    def loss(target, others):
        return others * others / 64 - target

    expected = dense(problem, loss=loss, **ARCFACE)
    assert_close(run(problem, 2, loss=loss, engine="cuda", **ARCFACE), expected)


def test_predict_is_float32_whatever_the_products_type(devices, short_blocks):
    problem, ctx = make_problem(7, 70, 16, **BIAS), devices(2)
    head = make_head(problem, ctx, engine="cuda", compute_dtype="float16", **BIAS)
    classes, logits = map(joined, head.predict(split(problem.x, ctx), k=5))
    expected = problem.x.astype("f8") @ problem.weight.T + problem.bias
    np.testing.assert_array_equal(classes, np.argsort(-expected)[:, :5])
    assert_close(logits, -np.sort(-expected)[:, :5])


@pytest.mark.parametrize("name", ["bias-smoothed-ignored", "centers"])
def test_ranking(name, devices, short_blocks):
    options = {key: value for key, value in COVERED[name].items() if key != "label_smoothing"}
    check_ranking(devices(2), 70, options, engine="cuda")


def test_predict_scores_a_class_by_its_closest_center(devices, short_blocks):
    problem, ctx = make_problem(7, 70, 16, **COVERED["centers"]), devices(2)
    head = make_head(problem, ctx, engine="cuda", **COVERED["centers"])
    classes, logits = map(joined, head.predict(split(problem.x, ctx), k=5))
    x, weight = (a / np.linalg.norm(a, axis=-1, keepdims=True) for a in (problem.x, problem.weight))
    expected = 64 * (weight.astype("f8") @ x.T).max(1).T
    np.testing.assert_array_equal(classes, np.argsort(-expected)[:, :5])
    assert_close(logits, -np.sort(-expected)[:, :5])


@property_test
@given(st.integers(1, 50), st.integers(2, 300), st.floats(0.001, 0.99), st.integers(0, 2**56))
def test_draws_the_native_engines_sample(devices, batch, classes, rate, key):
    problem, ctx = make_problem(batch, classes, 16), devices(2)
    head = make_head(problem, ctx, engine="cuda", sample_rate=rate, **ARCFACE)
    shard = head._store.shards()[-1]
    forward = shard.new_pass(head._store.options, "float32")
    shard.engine.prepare(forward, mx.nd.array(problem.x, ctx[-1]), problem.y, key)
    rows = local_rows(shard.ops, problem.y, shard.classes)
    expected = draw_sample(shard.ops, rows, shard.classes, rate, key)
    in_use = slice(None) if expected.in_use is None else expected.in_use.asnumpy() > 0
    np.testing.assert_array_equal(forward.sample.rows, expected.rows[in_use])
    np.testing.assert_array_equal(forward.sample.targets, expected.targets)


@pytest.mark.parametrize("name", ["arcface", "bias-smoothed-ignored"])
def test_a_sampled_step_is_the_dense_step_over_its_sample(name, devices, short_blocks):
    options = COVERED[name]
    problem = make_problem(9, 120, 16, **options)
    found = run(problem, 2, engine="cuda", sample_rate=0.4, seed=3, **options)
    moved = np.flatnonzero(found.weight.any(1))
    native = run(problem, 2, engine="native", sample_rate=0.4, seed=3, **options)
    np.testing.assert_array_equal(moved, np.flatnonzero(native.weight.any(1)))
    assert 40 <= len(moved) <= 48
    assert_close(found, Outcome(*dense(problem, rows=moved, shards=len(devices(2)), **options)))


@pytest.mark.parametrize("name", ["bias", pytest.param("capped", marks=pytest.mark.slow)])
def test_a_samples_weights_count_in_others_alone(name, devices, short_blocks):
    problem, ctx = make_problem(9, 120, 16, **COVERED[name]), devices(2)
    found = []
    for engine in ("cuda", "native"):
        head = make_head(problem, ctx, engine=engine, sample_rate=0.4, seed=3, **COVERED[name])
        with mx.autograd.train_mode():
            scores = head.scores(split(problem.x, ctx), split(problem.y, ctx))
        found.append([joined(parts) for parts in zip(*scores)])
    np.testing.assert_allclose(*found, rtol=1e-4, atol=1e-5)
