import numpy as np
import pytest
import torch

from mpsoftmax.torch import ShardAdamW, ShardSGD
from tests.reference import (
    MORE_SETTINGS,
    SETTINGS,
    assert_close,
    dense,
    dense_losses,
    dense_scores,
    make_problem,
)
from tests.torch.harness import ENGINES, backward, make_head, on_device


def sampled_gradients(problem, weights, rows, options):
    leaves = [w.clone().requires_grad_() for w in weights]
    x, y = torch.tensor(problem.x).double(), torch.tensor(problem.y)
    losses = dense_losses(
        x, y, *leaves, rows=rows, **{k: options[k] for k in options if k != "bias"}
    )
    return losses, torch.autograd.grad(losses, leaves, torch.tensor(problem.upstream).double())


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["arcface-smoothed-ignored", "bias"])
@pytest.mark.parametrize("rate", [0.4, 0.05], ids=["filled", "outnumbered"])
def test_sgd_equals_the_dense_model_on_the_sampled_rows(rate, name, engine, samples, short_blocks):
    options, start = SETTINGS[name], make_problem(9, 60, 16, **SETTINGS[name])
    head = make_head(start, engine=engine, sample_rate=rate, seed=0, **options)
    optimizer = ShardSGD(head, lr=0.01, momentum=0.9, weight_decay=0.1)
    weights = [p.detach().cpu().double() for p in head.parameters()]
    velocities = [torch.zeros_like(w) for w in weights]
    for step, passes in enumerate([1, 2, 1]):
        before, totals = head.get_weight(), [0] * len(weights)
        for number in range(passes):
            problem = make_problem(9, 60, 16, seed=3 * step + number, **options)
            losses, _ = backward(head, problem)
            positives = set(problem.y) - {options.get("ignore_index")}
            assert positives <= set(samples[-1])
            assert len(samples[-1]) == max(int(rate * 60), len(positives))
            expected, gradients = sampled_gradients(problem, weights, samples[-1], options)
            assert_close(losses, expected)
            totals = [total + gradient for total, gradient in zip(totals, gradients)]
        optimizer.step()
        rows = np.unique(np.concatenate(samples[-passes:]))
        for weight, velocity, total in zip(weights, velocities, totals):
            velocity[rows] = (0.9 * velocity + total + 0.1 * weight)[rows]
            weight[rows] -= 0.01 * velocity[rows]
        assert np.flatnonzero((head.get_weight() != before).any(1)).tolist() == rows.tolist()
    for parameter, velocity in zip(head.parameters(), velocities):
        assert_close(optimizer.state[parameter]["momentum_buffer"], velocity)
    assert_close(head.get_weight() - start.weight, weights[0].numpy() - start.weight)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("kind", [ShardSGD, ShardAdamW])
def test_other_rows_are_never_read(kind, engine, samples):
    problem, options = (
        make_problem(9, 60, 16),
        {"sample_rate": 0.3, "seed": 1, **SETTINGS["arcface"]},
    )
    backward(make_head(problem, **options), problem)
    unread = np.setdiff1d(np.arange(60), samples[0])
    problem.weight[unread] = np.nan
    head = make_head(problem, engine=engine, **options)
    optimizer = kind(head, lr=0.1)
    assert all(result.isfinite().all() for result in backward(head, problem))
    optimizer.step()
    assert np.flatnonzero(np.isnan(head.get_weight()).any(1)).tolist() == unread.tolist()


def test_without_a_margin_the_sampled_denominator_is_unbiased():
    problem = make_problem(9, 200, 16, bias=True)
    # The batch's classes are the likeliest, as popular ones are.
    problem.bias[problem.y] += 2
    head = make_head(problem, sample_rate=0.2, bias=True, seed=0)
    x, y = on_device(problem.x * 0.2), on_device(problem.y)
    with torch.no_grad():
        mean = sum(head.scores(x, y).others.exp() for _ in range(200)) / 200
        assert_close(mean, head.eval().scores(x, y).others.exp(), 0.05)


@pytest.mark.parametrize("name", ["bias", "capped"])
@pytest.mark.parametrize("engine", ENGINES)
def test_a_samples_weights_count_in_others_alone(engine, name, samples, tiling):
    options = dict((SETTINGS | MORE_SETTINGS)[name])
    problem = make_problem(9, 900, 16, **options)
    problem = problem._replace(x=problem.x.round(), weight=(problem.weight * 16).round() / 16)
    head = make_head(problem, engine=engine, sample_rate=0.4, compute_dtype="float16", **options)
    scores, _ = head.scores(on_device(problem.x), on_device(problem.y)), options.pop("bias")
    x, y, weight, bias = map(torch.tensor, problem[:4])
    expected = dense_scores(
        x.double(), y, weight.double(), bias.double(), rows=samples[0], **options
    )
    torch.testing.assert_close([a.double().cpu() for a in scores], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_stored_gradient_and_evaluation(engine, samples):
    problem, options = make_problem(9, 60, 16), SETTINGS["arcface"]
    head = make_head(problem, engine=engine, sample_rate=0.1, **options)
    backward(head, problem)
    assert_close(head.weight.grad, dense(problem, rows=samples[0], **options).weight)
    losses = head.eval()(on_device(problem.x), on_device(problem.y), "none")
    assert_close(losses, dense(problem, **options).losses)
