"""`gradient_samples` and several labels a row on the CUDA engine."""

import numpy as np
import pytest

from mpsoftmax import CosFace, ShardedTrainer
from mpsoftmax.engines.cuda import batch
from tests.draws import UNBIASED_BELOW, bias_of_draws, crowded_problem
from tests.gluon.harness import backward, make_head, run
from tests.reference import (
    MORE_SETTINGS,
    SETTINGS,
    assert_close,
    dense,
    loss_of_several,
    make_problem,
    with_labels,
)

ALL, SOFT = SETTINGS | MORE_SETTINGS, {"margin": CosFace(0.2, 12)}


def slow(*values):
    """Each needs kernels of its own, which take the C++ compiler some seconds."""
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "name", ["arcface", slow("bias-smoothed-ignored"), slow("capped"), slow("centers-curricular")]
)
def test_the_loss_is_exact_and_the_gradient_that_of_the_draws(name, draws, short_blocks):
    problem = make_problem(9, 100, 16, **ALL[name])
    outcome = run(problem, 3, engine="cuda", gradient_samples=35, seed=0, **ALL[name])
    assert_close(outcome, dense(problem, drawn=draws[0], **ALL[name]))


def test_the_draws_follow_the_softmax_over_blocks_and_threads(draws, devices, monkeypatch):
    monkeypatch.setattr("mpsoftmax.engines.cuda.blocks.CLASS_MULTIPLE", 192)
    monkeypatch.setattr("mpsoftmax.engines.cuda.blocks.WORKSPACE_BYTES", 0)
    problem, ctx = crowded_problem(512), devices(1)
    head = make_head(problem, ctx, engine="cuda", gradient_samples=4, seed=0, **SOFT)
    for _ in range(40):
        backward(head, problem, ctx)
    assert bias_of_draws(draws, problem, **SOFT) < UNBIASED_BELOW


def test_momentum_decay_and_clipping_act_on_every_row(draws, devices):
    problem, ctx = make_problem(5, 60, 16), devices(1)
    head = make_head(problem, ctx, engine="cuda", gradient_samples=2, seed=0, **SOFT)
    trainer = ShardedTrainer(head, "sgd", {"learning_rate": 1.0, "momentum": 0.9, "wd": 0.01})
    weight, velocity = problem.weight.astype(float), 0
    for _ in range(2):
        backward(head, problem, ctx)
        gradient = dense(problem._replace(weight=weight), drawn=draws[-1], **SOFT).weight
        trainer.allreduce_grads()
        trainer.clip_grad_norm(0.5)
        trainer.update(1)
        velocity = 0.9 * velocity - (0.5 * gradient / np.linalg.norm(gradient) + 0.01 * weight)
        weight = weight + velocity
    assert_close(head.get_weight() - problem.weight, weight - problem.weight)


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("arcface", {"memory_budget": 0}),
        slow("capped", {"sample_rate": 0.6}),
        slow("centers-filtered", {"gradient_samples": 3}),
    ],
    ids=["exact", "sampled", "drawn"],
)
def test_any_loss_of_several_labels_has_the_dense_gradients(
    name, own, draws, short_blocks, monkeypatch
):
    options, samples = ALL[name], []
    problem = with_labels(make_problem(9, 70, 16, **options), 3, **options)
    monkeypatch.setattr(
        batch,
        "_draw_sample",
        lambda *a, draw=batch._draw_sample: samples.append(draw(*a)) or samples[-1],
    )
    outcome = run(problem, 1, None, loss_of_several, engine="cuda", seed=0, **own, **options)
    chosen = {"rows": samples[0].asnumpy() if samples else None, "drawn": draws[0]}
    assert_close(outcome, dense(problem, loss=loss_of_several, **chosen, **options))
