"""`head.scores` with (..., K) labels."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mpsoftmax.torch import ShardedSoftmaxHead
from tests.pages import python_blocks
from tests.reference import (
    MORE_SETTINGS,
    SETTINGS,
    assert_close,
    combinations,
    dense,
    dense_scores,
    loss_of_several,
    make_problem,
    with_labels,
)
from tests.torch.harness import ENGINES, make_head, on_device, run

ALL = SETTINGS | MORE_SETTINGS


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("arcface-smoothed-ignored", {}),
        ("capped", {"sample_rate": 0.6}),
        ("centers-filtered", {"gradient_samples": 3}),
    ],
    ids=["exact", "sampled", "drawn"],
)
def test_any_loss_has_the_dense_gradients(name, own, engine, samples, draws):
    options = ALL[name]
    problem = with_labels(make_problem(9, 70, 16, **options), 3, **options)
    outcome = run(problem, True, loss_of_several, engine=engine, seed=0, **own, **options)
    chosen = {"rows": samples[0] if samples else None, "drawn": draws[0]}
    assert_close(outcome, dense(problem, loss=loss_of_several, **chosen, **options))


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(2, 12), st.integers(70, 90), st.sampled_from([1, 2, 5, 64]), combinations())
def test_any_sizes_and_options(batch, classes, count, options):
    problem = with_labels(make_problem(batch, classes, 8, **options), count, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mpsoftmax.engines.native.NativeEngine.block_size", lambda *_: 23)
        outcome = run(problem, loss=loss_of_several, engine="native", **options)
    assert_close(outcome, dense(problem, loss=loss_of_several, **options))


def test_each_tile_hides_all_of_a_rows_labels(tiling):
    options = {"margin": SETTINGS["arcface"]["margin"], "ignore_index": -1}
    problem = with_labels(make_problem(12, 600, 16, **options), 5, **options)
    problem.y[7] = -1
    problem.x[:] += 9 * problem.weight[problem.y].sum(1)
    head = make_head(problem, engine="triton", compute_dtype="float16", **options)
    with torch.no_grad():
        scores = head.scores(
            on_device(problem.x).view(3, 4, 16), on_device(problem.y).view(3, 4, 5)
        )
    assert [tuple(score.shape) for score in scores] == [(3, 4, 5), (3, 4), (3, 4)]
    x, weight = (torch.tensor(a).double() for a in (problem.x, problem.weight))
    for ours, expected in zip(scores, dense_scores(x, torch.tensor(problem.y), weight, **options)):
        assert_close(ours.flatten(0, 1).clamp(min=-99), expected.clamp(min=-99), 1e-3)


def test_padding_stops_a_nan_that_a_loss_makes_of_it():
    head, x = ShardedSoftmaxHead(9, 4, ignore_index=-1), torch.ones(2, 4, requires_grad=True)
    scores = head.scores(x, torch.tensor([[3, -1], [-1, -1]]))
    (scores.target.abs().sqrt().sum() + (scores.others + 1e30).sqrt()[1]).backward()
    assert np.isfinite(head.weight.grad).all()
    assert x.grad[0].all()
    assert not x.grad[1].any()


@pytest.mark.parametrize(
    ("method", "labels", "message"),
    [
        ("scores", torch.zeros(2, 65).long(), r"1 to 64 for each of those, not \(2, 65\)"),
        ("scores", torch.zeros(2, 0).long(), r"not \(2, 0\)"),
        ("scores", torch.tensor([[0, 1], [2, 9]]), "label 9 in row 1"),
        ("forward", torch.zeros(2, 2).long(), r"need labels of shape \(2,\), not \(2, 2\)"),
    ],
)
def test_bad_labels_are_named(method, labels, message):
    with pytest.raises(ValueError, match=message):
        getattr(ShardedSoftmaxHead(9, 4), method)(torch.ones(2, 4), labels)


def test_the_docs_losses_are_pytorchs_with_soft_targets():
    torch.manual_seed(0)
    x, labels = torch.randn(32, 16) * 50, torch.randint(4, (32,))
    names = {"torch": torch, "ShardedSoftmaxHead": ShardedSoftmaxHead, "x": x, "labels": labels}
    exec("\n".join(python_blocks("losses.md", "Several labels a row")), names)
    weight, partners, teacher = names["head"].weight.double(), names["partners"], names["teacher"]
    one_hot, soft = torch.eye(1000).double(), torch.zeros(32, 1000).double()
    cases = {
        "mixup": (
            0.7 * x + 0.3 * x[partners],
            0.7 * one_hot[labels] + 0.3 * one_hot[labels[partners]],
        ),
        "distillation": (x, soft.scatter(1, teacher.indices, teacher.values.double().softmax(1))),
        "multi_label": (
            x[:2],
            torch.stack([one_hot[[3, 14]].mean(0), one_hot[[15, 92, 6]].mean(0)]),
        ),
    }
    for name, (inputs, targets) in cases.items():
        expected = torch.nn.functional.cross_entropy(inputs.double() @ weight.T, targets)
        assert_close(names[name], expected)
        assert_close(
            *(torch.autograd.grad(a, names["head"].weight)[0] for a in (names[name], expected))
        )
