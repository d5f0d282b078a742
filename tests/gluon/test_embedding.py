import numpy as np
import pytest
import torch

from tests.gluon.harness import (
    ENGINES,
    ShardedEmbedding,
    ShardedSoftmaxHead,
    ShardedTrainer,
    cpus,
    joined,
    make_head,
    mx,
    split,
    stored_gradient,
)
from tests.reference import SETTINGS, assert_close, dense_losses, make_problem


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("name", "sample_rate"), [("bias", 1), ("arcface", 1), ("plain", 0.4)])
def test_tied_weights_get_both_gradients(name, sample_rate, engine, samples, short_blocks):
    problem, ctx, options = (
        make_problem(12, 42, 16, **SETTINGS[name]),
        cpus(3),
        dict(SETTINGS[name]),
    )
    tokens = np.array([[0, 39, 5, 5], [5, 17, 0, 22], [5, 5, 30, 31]])
    head = make_head(problem, ctx, engine=engine, sample_rate=sample_rate, seed=0, **options)
    with mx.autograd.record():
        vectors = ShardedEmbedding(head)(split(tokens, ctx))
        losses = head([v * 2 for v in vectors], split(problem.y.reshape(3, 4), ctx))
    for loss in losses:
        loss.backward()
    ShardedTrainer(head, "sgd", {"learning_rate": 1.0}).step(1)

    np.testing.assert_array_equal(joined(vectors), problem.weight[tokens])
    weight = torch.tensor(problem.weight).double().requires_grad_()
    bias = torch.tensor(problem.bias).double() if options.pop("bias", False) else None
    if sample_rate < 1:
        options |= {"rows": np.concatenate(samples), "shards": 3}
    dense_losses(
        weight[tokens.ravel()] * 2, torch.tensor(problem.y), weight, bias, **options
    ).sum().backward()
    assert_close(problem.weight - head.get_weight(), weight.grad)


@pytest.mark.parametrize("equal", [False, True], ids=["random", "equal"])
def test_a_large_backward_pass_is_exact_and_repeats_bit_for_bit(equal):
    rng, ctx = np.random.default_rng(0), cpus(2)
    tokens = np.full((1024, 160), 7) if equal else rng.integers(50_000, size=(1024, 160))
    upstream = rng.random((1024, 160, 20), np.float32)
    head = ShardedSoftmaxHead(50_000, 20, ctx)
    head.initialize()
    gradients = []
    for _ in range(2):
        with mx.autograd.record():
            vectors = ShardedEmbedding(head)(split(tokens, ctx))
        mx.autograd.backward(vectors, split(upstream, ctx))
        gradients.append(stored_gradient(head))
    np.testing.assert_array_equal(*gradients)
    expected = torch.zeros(50_000, 20, dtype=torch.float64)
    expected.index_add_(
        0, torch.tensor(tokens.ravel()), torch.tensor(upstream).view(-1, 20).double()
    )
    assert_close(gradients[0], expected, 1e-6)


def test_a_bad_token_is_named():
    head = make_head(make_problem(4, 9, 4), mx.cpu(), ignore_index=-100)
    with pytest.raises(ValueError, match="token -100 in row 1"):
        ShardedEmbedding(head)(mx.nd.array([3, -100]))


def test_the_padding_index_gets_no_gradient():
    problem, ctx, tokens = make_problem(6, 20, 16), cpus(2), np.array([0, 12, 5, 12])
    head = make_head(problem, ctx)
    with mx.autograd.record():
        vectors = ShardedEmbedding(head, padding_idx=12)(split(tokens, ctx))
    mx.autograd.backward(vectors)
    np.testing.assert_array_equal(joined(vectors), problem.weight[tokens])
    np.testing.assert_array_equal(stored_gradient(head)[:, 0], np.isin(range(20), [0, 5]))
