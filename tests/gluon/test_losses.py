"""Sub-centres, filtering, soft-capping, the later margins, and losses written over `scores`."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mpsoftmax
import mpsoftmax.torch
from tests.gluon.harness import (
    ENGINES,
    ShardedTrainer,
    backward,
    cpus,
    joined,
    make_head,
    mx,
    run,
    split,
)
from tests.reference import (
    MORE_SETTINGS,
    SETTINGS,
    assert_close,
    combinations,
    dense,
    dense_logits,
    dense_scores,
    make_problem,
    own_loss,
)
from tests.torch.test_losses import SquaredGap, exact_arrays, without_bias

CTX = cpus(3)


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(
    options=combinations(),
    sizes=st.lists(st.integers(1, 6), min_size=1, max_size=4).filter(lambda s: sum(s) > 3),
    shape=st.tuples(st.integers(4, 600), st.integers(4, 20)),
    loss=st.sampled_from([None, own_loss]),
)
def test_any_combination(options, sizes, shape, loss):
    problem = make_problem(sum(sizes), *shape, **options)
    outcome = run(problem, len(sizes), sizes, loss, **options)
    assert_close(outcome, dense(problem, loss=loss, **options))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", MORE_SETTINGS)
def test_matches_dense(name, engine, short_blocks):
    options = MORE_SETTINGS[name]
    problem = make_problem(9, 7 if engine == "triton" else 30, 16, **options)
    assert_close(run(problem, 2, engine=engine, **options), dense(problem, **options))


@pytest.mark.parametrize("engine", ENGINES)
def test_scores_and_a_loss_over_them(engine):
    options = MORE_SETTINGS["capped"]
    problem = make_problem(12, 9, 16, **options)
    head, counted = make_head(problem, CTX, engine=engine, **options), problem.y != 1
    scores = head.scores(
        split(problem.x.reshape(6, 2, 16), CTX), split(problem.y.reshape(6, 2), CTX)
    )
    assert [part.target.context for part in scores] == CTX
    expected = dense_scores(*exact_arrays(problem), **without_bias(options))
    for parts, exact in zip(zip(*scores), expected):
        assert_close(joined(parts).ravel()[counted], exact[counted])
        assert joined(parts).ravel()[~counted].tolist() == exact[~counted].float().tolist()
    outcome = run(problem, 3, loss=own_loss, engine=engine, **options)
    assert_close(outcome, dense(problem, loss=own_loss, **options))


def test_ignored_rows_neither_spoil_the_gradient_nor_skip_the_step():
    options = SETTINGS["bias-smoothed-ignored"]
    problem = make_problem(8, 9, 16, **options)
    head = make_head(problem, CTX, **options)
    trainer = ShardedTrainer(head, "sgd", {"learning_rate": 1.0}, skip_nonfinite=True)
    backward(head, problem, CTX, loss=lambda target, others: (others - target).exp().sqrt())
    trainer.step(1)
    assert trainer.skipped is None
    expected = dense(problem, loss=lambda target, others: ((others - target) / 2).exp(), **options)
    assert_close(problem.weight - head.get_weight(), expected.weight)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("rate", [0.6, 0.05], ids=["filled", "outnumbered"])
def test_sub_centres_with_sampling_and_accumulation(rate, engine, samples):
    options, ctx, total = MORE_SETTINGS["centers"], cpus(2), 0
    start = make_problem(6, 20, 16, **options)
    head = make_head(start, ctx, engine=engine, sample_rate=rate, seed=0, **options)
    head.collect_params().setattr("grad_req", "add")
    for number, loss in enumerate([None, own_loss]):
        problem = make_problem(6, 20, 16, number, **options)._replace(weight=start.weight)
        x_gradient = backward(head, problem, ctx, loss=loss)[1]
        expected = dense(problem, loss=loss, rows=np.concatenate(samples[-2:]), **options)
        assert_close(x_gradient, expected.x)
        total += expected.weight
    ShardedTrainer(head, "sgd", {"learning_rate": 1.0, "momentum": 0.5}).step(1)
    assert_close(start.weight - head.get_weight(), total)


@pytest.mark.parametrize("name", ["centers", "capped"])
def test_predict(name, short_blocks):
    options = MORE_SETTINGS[name]
    problem = make_problem(6, 23, 16, **options)
    classes, scores = make_head(problem, CTX, **options).predict(split(problem.x, CTX), 4)
    expected = dense_logits(*exact_arrays(problem), **without_bias(options))[0].topk(4)
    assert joined(classes).tolist() == expected.indices.tolist()
    assert_close(joined(scores), expected.values)


def test_sub_centres_and_the_running_cosine_move_between_shard_counts_and_frameworks(tmp_path):
    options = MORE_SETTINGS["centers-curricular"]
    problem = make_problem(9, 11, 16, **options)
    heads = [make_head(problem, cpus(count), **options) for count in (3, 2)]
    trainers = [ShardedTrainer(head, "adam", skip_nonfinite=True) for head in heads]
    backward(heads[0], problem, CTX)
    trainers[0].step(1)
    heads[0].save(tmp_path)
    trainers[0].save_states(tmp_path)
    heads[1].load(tmp_path)
    trainers[1].load_states(tmp_path)
    # A skipped step must leave the running cosine alone.
    backward(heads[0], problem._replace(upstream=problem.upstream * np.inf), CTX)
    trainers[0].step(1)
    for head, trainer in zip(heads, trainers):
        backward(head, problem, head.ctx)
        trainer.step(1)
    assert_close(*(head.get_weight() - problem.weight for head in heads))
    assert_close(*(head._margin_state().asnumpy() for head in heads), 1e-6)
    other = mpsoftmax.torch.ShardedSoftmaxHead(11, 16, **options)
    other.load(tmp_path)
    target = dense_scores(*exact_arrays(problem), **options)[0]
    assert_close(other.mean_cosine, torch.stack([0.01 * target.mean() / 30]))


def test_a_plain_head_reads_the_weights_of_a_margin_but_refuses_to_use_them(tmp_path):
    problem = make_problem(9, 11, 16)
    make_head(problem, CTX, **SETTINGS["arcface"]).save(tmp_path)
    plain = make_head(problem, CTX)
    with pytest.warns(UserWarning, match="trained with ArcFace"):
        plain.load(tmp_path)
    for call in (lambda: backward(plain, problem, CTX), lambda: plain.predict(None)):
        with pytest.raises(ValueError, match="trained with ArcFace"):
            call()
    plain.set_weight(plain.get_weight())
    assert_close(backward(plain, problem, CTX)[1], dense(problem).x)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_new_margin(engine):
    problem, margin = make_problem(9, 20, 16), SquaredGap()
    expected = dense(problem, margin=margin, loss=margin.loss)
    assert_close(run(problem, 2, engine=engine, margin=margin), expected)


def test_assignments_between_steps(samples):
    problem, arcface = make_problem(6, 30, 16), mpsoftmax.ArcFace(0.2, 30)
    head = make_head(problem, CTX, margin=mpsoftmax.ArcFace(0))
    trainer = ShardedTrainer(head, "sgd", {"learning_rate": 1.0})
    for margin, rate, smoothing in [
        (arcface, 0.5, 0.0),
        (mpsoftmax.CosFace(), 1, 0.1),
        (arcface, 0.6, 0.2),
    ]:
        head.margin, head.sample_rate, head.label_smoothing = margin, rate, smoothing
        head.set_weight(problem.weight)
        backward(head, problem, CTX)
        with pytest.raises(ValueError, match="while a gradient waits"):
            head.sample_rate = 0.5 if rate == 1 else 1
        trainer.step(1)
        rows = np.concatenate(samples[-3:]) if rate < 1 else None
        expected = dense(problem, margin=margin, label_smoothing=smoothing, rows=rows)
        assert_close(problem.weight - head.get_weight(), expected.weight)
    for name in ("num_classes", "in_units", "ctx", "comm", "use_bias", "engine", "seed", "softcap"):
        with pytest.raises(AttributeError, match=name):
            setattr(head, name, getattr(head, name))


def test_lamb_refuses_a_sample_rate_that_was_assigned_later():
    problem = make_problem(6, 30, 16)
    head = make_head(problem, CTX)
    trainer, head.sample_rate = ShardedTrainer(head, "lamb"), 0.5
    backward(head, problem, CTX)
    with pytest.raises(ValueError, match=r"sample_rate=0\.5"):
        trainer.step(1)


@pytest.mark.parametrize(
    ("name", "word"),
    [
        ("magface", "MagFace"),
        ("curricular", "CurricularFace"),
        ("filtered", "interclass_threshold"),
        ("capped", "softcap"),
        ("centers", "sub_centers"),
    ],
)
def test_the_symbol_form_refuses_by_name(name, word):
    head = make_head(make_problem(4, 9, 4, **MORE_SETTINGS[name]), CTX, **MORE_SETTINGS[name])
    with pytest.raises(ValueError, match=f"does not support {word}"):
        head.symbol(mx.sym.var("data"), mx.sym.var("label"))
