import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpsoftmax import AdaFace, ArcFace, CombinedMargin, CosFace
from tests.gluon.harness import (
    ENGINES,
    ShardedSoftmaxHead,
    backward,
    cpus,
    joined,
    make_head,
    mx,
    run,
    split,
    stored_gradient,
)
from tests.reference import SETTINGS, adaface_statistics, assert_close, dense, make_problem

ARCFACE = SETTINGS["arcface"]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", SETTINGS)
def test_matches_dense(name, engine, short_blocks):
    problem = make_problem(13, 50, 16, **SETTINGS[name])
    expected = dense(problem, **SETTINGS[name])
    assert_close(run(problem, 3, engine=engine, **SETTINGS[name]), expected)


@pytest.mark.parametrize("shards", [*range(1, 18), 64])
def test_any_shard_count(shards):
    problem = make_problem(70, 131, 8, seed=shards)
    assert_close(run(problem, shards, **ARCFACE), dense(problem, **ARCFACE))


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    sizes=st.lists(st.integers(1, 6), min_size=1, max_size=6).filter(lambda s: sum(s) > 3),
    extra_classes=st.integers(0, 600),
    width=st.integers(4, 20),
    name=st.sampled_from(sorted(SETTINGS)),
    budget=st.sampled_from([None, 0, 5000]),
)
def test_any_sizes(sizes, extra_classes, width, name, budget):
    problem = make_problem(sum(sizes), max(3, len(sizes)) + extra_classes, width, **SETTINGS[name])
    outcome = run(problem, len(sizes), sizes, memory_budget=budget, **SETTINGS[name])
    assert_close(outcome, dense(problem, **SETTINGS[name]))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["arcface", "bias"])
def test_one_class_per_shard(name, engine):
    problem = make_problem(9, 4, 16, **SETTINGS[name])
    assert_close(run(problem, 4, engine=engine, **SETTINGS[name]), dense(problem, **SETTINGS[name]))


@pytest.mark.parametrize("name", ["arcface", "plain"])
def test_a_single_class_has_no_loss(name):
    outcome = run(make_problem(5, 1, 8), 1, **SETTINGS[name])
    assert not any(array.any() for array in outcome[:3])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("sizes", [[0, 5, 0, 2], [7, 0, 0, 0]])
def test_empty_parts(sizes, engine):
    problem = make_problem(7, 20, 16)
    with mx.np_shape(True):
        assert_close(run(problem, 4, sizes, engine=engine, **ARCFACE), dense(problem, **ARCFACE))
        classes, _ = make_head(problem, cpus(4)).predict(split(problem.x, cpus(4), sizes), 2)
        assert [part.shape for part in classes] == [(size, 2) for size in sizes]


def test_bare_arrays_and_the_stock_trainer_on_one_device():
    problem = make_problem(6, 20, 8)
    head = make_head(problem, mx.cpu(), **ARCFACE)
    trainer = mx.gluon.Trainer(head.collect_params(), "sgd", {"learning_rate": 1.0})
    with mx.autograd.record():
        losses = head(mx.nd.array(problem.x), mx.nd.array(problem.y))
    losses.backward(mx.nd.array(problem.upstream))
    trainer.step(1)
    expected = dense(problem, **ARCFACE)
    assert_close(losses.asnumpy(), expected.losses)
    assert_close(problem.weight - head.get_weight(), expected.weight)


def test_leading_axes_and_float16_embeddings():
    problem, ctx = make_problem(12, 30, 8), cpus(2)
    problem = problem._replace(x=problem.x.astype("float16"))
    xs = split(problem.x.reshape(4, 3, 8), ctx)
    for x in xs:
        x.attach_grad()
    with mx.autograd.record():
        losses = make_head(problem, ctx)(xs, split(problem.y.reshape(4, 3), ctx))
    mx.autograd.backward(losses, split(problem.upstream.reshape(4, 3), ctx))
    expected = dense(problem)
    assert_close(joined(losses), expected.losses.reshape(4, 3))
    assert_close(joined([x.grad for x in xs]), expected.x.reshape(4, 3, 8), 2**-11)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["arcface", "bias"])
def test_budget_and_repetition_do_not_change_a_bit(name, engine, short_blocks):
    problem = make_problem(9, 40, 16, **SETTINGS[name])
    first, *others = (
        run(problem, 2, engine=engine, memory_budget=budget, **SETTINGS[name])
        for budget in (None, None, 0, 300)
    )
    for other in others:
        np.testing.assert_equal(tuple(other), tuple(first))


@pytest.mark.parametrize("budget", [0, 40_000])
def test_keeps_no_more_than_the_budget(budget, monkeypatch):
    from mpsoftmax.gluon.ndarray_ops import NDArrayOps

    problem, ctx, sizes = make_problem(16, 4096, 4), cpus(2), []
    head = make_head(problem, ctx, memory_budget=budget, **ARCFACE)
    empty = NDArrayOps.empty
    monkeypatch.setattr("mpsoftmax.gluon.ndarray_ops.CPU_BLOCK_ELEMENTS", 16 * 256)
    monkeypatch.setattr(NDArrayOps, "empty", lambda *a: sizes.append(a[1]) or empty(*a))
    backward(head, problem, ctx)
    assert_close(stored_gradient(head), dense(problem, **ARCFACE).weight)
    # Per device: what is kept, and one block of workspace in each pass.
    assert sizes.count((256, 16)) == 2 * (budget // (256 * 16 * 4) + 2)
    assert max(shape[0] for shape in sizes) == 256

    # The next call keeps its exponentials in the same arrays, if its batch is as large.
    sizes.clear()
    backward(head, problem, ctx)
    assert_close(stored_gradient(head), dense(problem, **ARCFACE).weight)
    assert sizes.count((256, 16)) == 2 * 2
    smaller = problem._replace(x=problem.x[:9], y=problem.y[:9], upstream=problem.upstream[:9])
    monkeypatch.setattr("mpsoftmax.gluon.ndarray_ops.CPU_BLOCK_ELEMENTS", 9 * 256)
    backward(head, smaller, ctx)
    assert_close(stored_gradient(head), dense(smaller, **ARCFACE).weight)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_shard_past_the_array_limit_is_several_arrays(engine, monkeypatch, tmp_path):
    monkeypatch.setattr("mpsoftmax.gluon.store.ARRAY_LIMIT", 16 * 8)
    problem = make_problem(9, 33, 16)
    assert_close(run(problem, 2, engine=engine, **ARCFACE), dense(problem, **ARCFACE))
    head = make_head(problem, cpus(2), engine=engine)
    pieces = list(head.collect_params().values())
    assert [p.shape[0] for p in pieces] == [6, 6, 5, 6, 5, 5]
    assert [p.list_ctx() for p in pieces] == [[mx.cpu(0)]] * 3 + [[mx.cpu(1)]] * 3
    np.testing.assert_array_equal(joined([p.data() for p in pieces]), problem.weight)
    with pytest.raises(ValueError, match=r"head\.save"):
        head.save_parameters(str(tmp_path / "head.params"))


MARGINS = [ArcFace(), ArcFace(scale=256), CosFace(), CombinedMargin(1.35, 0, 0), AdaFace()]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("margin", MARGINS, ids=repr)
def test_finite_at_cosines_of_one_and_for_a_zero_embedding(margin, engine):
    problem = make_problem(6, 12, 16)
    problem.weight[:] = np.eye(12, 16)
    problem.x[:] = problem.weight[problem.y] * np.array([1, -1, 0, 3, -3, 1])[:, None]
    problem.x[5] = problem.weight[problem.y[5] - 1]
    outcome = run(problem, 3, margin=margin, engine=engine)
    assert all(np.abs(array).max() < 2e3 for array in outcome[:3])
    assert outcome.losses.min() >= 0
    assert not outcome.x[2].any()


@pytest.mark.parametrize("engine", ENGINES)
def test_plain_logits_of_ten_thousand(engine):
    problem = make_problem(8, 30, 16)
    problem = problem._replace(x=problem.x * 2000)
    assert np.abs(problem.x @ problem.weight.T).max() > 1e4
    assert_close(run(problem, 4, engine=engine), dense(problem))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("sign", [1, -1])
def test_every_cosine_near_one_end_with_a_tiny_upstream(sign, engine):
    problem = make_problem(8, 30, 16)
    problem = problem._replace(
        x=problem.x / 8 + sign, weight=problem.weight + 1, upstream=problem.upstream * 1e-9
    )
    ctx = cpus(2)
    head = make_head(problem, ctx, engine=engine, **ARCFACE)
    expected = dense(problem, **ARCFACE)
    assert_close(backward(head, problem, ctx)[1], expected.x)
    if engine == "native":
        assert_close(stored_gradient(head), expected.weight)


def test_a_tiny_loss_keeps_its_precision():
    problem = make_problem(4, 4, 4)._replace(weight=np.eye(4, dtype="float32"))
    problem = problem._replace(x=problem.weight[problem.y] * 25)
    assert_close(run(problem, 2).losses, np.full(4, 3 * np.exp(-25.0)))


@pytest.mark.parametrize("shards", [1, 4, 7, 8, 16])
@pytest.mark.parametrize("form", ["block", "symbol"])
def test_regression_case(form, shards):
    from tests.gluon.test_symbol import run_module

    np.random.seed(0)
    x = np.random.rand(512, 256)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    problem = make_problem(512, 500, 256)._replace(
        x=x.astype("float32"),
        y=np.random.randint(0, 500, 512),
        weight=np.ones((500, 256), "float32"),
        upstream=np.full(512, 1 / 512, "float32"),
    )
    runner = run if form == "block" else run_module
    outcome = runner(problem, shards, margin=ArcFace(0.5, 64), normalize_embeddings=False)
    assert outcome.losses.mean() == pytest.approx(28.333926, rel=1e-5)
    assert outcome.x.std() == pytest.approx(0.00030236, rel=1e-4)


@pytest.mark.parametrize("engine", ENGINES)
def test_adaface_tracks_lengths_only_while_training(engine):
    problem, ctx = make_problem(9, 20, 16), cpus(2)
    head = make_head(problem, ctx, margin=AdaFace(h=3.0), engine=engine)
    backward(head, problem, ctx)
    tracked = adaface_statistics(problem.x)
    losses = head(split(problem.x, ctx), split(problem.y, ctx))
    assert_close(joined(losses), dense(problem, margin=AdaFace(h=3.0), statistics=tracked).losses)
    backward(head, problem._replace(x=problem.x * np.nan), ctx)
    (statistics,) = head.collect_params(".*norm_statistics").values()
    assert_close(statistics.data().asnumpy(), tracked, 1e-6)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("name", "k"), [("arcface", 1), ("arcface", 9), ("bias", 23)])
def test_predict(name, k, engine, short_blocks):
    problem, ctx = make_problem(7, 23, 16, **SETTINGS[name]), cpus(3)
    head = make_head(problem, ctx, engine=engine, **SETTINGS[name])
    classes, scores = head.predict(split(problem.x, ctx), k)
    x, weight = problem.x.astype(float), problem.weight.astype(float)
    if name == "bias":
        logits = x @ weight.T + problem.bias
    else:
        logits = 64 * x @ weight.T / np.outer(*(np.linalg.norm(a, axis=1) for a in (x, weight)))
    assert [part.context for part in classes + scores] == ctx * 2
    assert (classes[0].dtype, scores[0].dtype) == (np.int64, np.float32)
    np.testing.assert_array_equal(joined(classes), np.argsort(-logits)[:, :k])
    assert_close(joined(scores), -np.sort(-logits)[:, :k])


def test_classes_past_float32s_whole_numbers_stay_exact(monkeypatch):
    monkeypatch.setattr("mpsoftmax.gluon.ndarray_ops.CPU_BLOCK_ELEMENTS", 2**22)
    count, ctx = 2**24 + 4, cpus(1)
    head = ShardedSoftmaxHead(count, 1, ctx)
    head.initialize(mx.init.Zero())
    head.collect_params()[f"{head.prefix}shard0_weight"].data()[2**24 + 1 : 2**24 + 2] = 30
    x = mx.nd.ones((1, 1))
    assert head.predict(x)[0].asscalar() == 2**24 + 1
    loss = head(x, mx.nd.array([2**24 + 1], dtype="int64"))
    assert_close(loss.asnumpy(), [(count - 1) * np.exp(-30.0)])
    with pytest.raises(TypeError, match="float32 labels hold at most 16777216"):
        head(x, mx.nd.array([3]))
