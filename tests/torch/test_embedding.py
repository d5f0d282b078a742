import numpy as np
import pytest
import torch

from mpsoftmax.torch import ShardedEmbedding, ShardedSoftmaxHead, ShardSGD, clip_grad_norm_
from tests.reference import SETTINGS, assert_close, dense_losses, make_problem
from tests.torch.harness import DEVICE, ENGINES, make_head, on_device


@pytest.mark.parametrize("late", [False, True], ids=["stored", "late"])
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["plain", "arcface"])
def test_tied_weights_get_both_gradients(name, engine, late, short_blocks):
    problem, tokens = make_problem(6, 20, 16), np.array([[0, 19, 5], [5, 17, 5]])
    head = make_head(problem, engine=engine, **SETTINGS[name])
    optimizer = ShardSGD(head, 1.0) if late else torch.optim.SGD(head.parameters(), 1.0)
    embedding = ShardedEmbedding(head)
    assert not list(embedding.parameters())
    vectors = embedding(on_device(tokens))
    np.testing.assert_array_equal(vectors.detach().cpu(), problem.weight[tokens])
    head(vectors.mul_(2), on_device(problem.y.reshape(2, 3))).backward()
    weight = torch.tensor(problem.weight).double().requires_grad_()
    losses = dense_losses(
        weight[tokens.ravel()] * 2, torch.tensor(problem.y), weight, **SETTINGS[name]
    )
    losses.mean().backward()
    assert_close(clip_grad_norm_(head, 0.1), torch.nn.utils.clip_grad_norm_(weight, 0.1))
    optimizer.step()
    assert_close(problem.weight - head.get_weight(), weight.grad)


@pytest.mark.parametrize("late", [False, True], ids=["stored", "late"])
def test_the_padding_index_is_that_of_pytorchs_embedding(late):
    problem, tokens = make_problem(6, 20, 16), on_device([0, 19, 5, 19])
    head, weight = make_head(problem), on_device(problem.weight, requires_grad=True)
    optimizer = ShardSGD(head, 1.0) if late else torch.optim.SGD(head.parameters(), 1.0)
    found = ShardedEmbedding(head, padding_idx=-1)(tokens)
    expected = torch.nn.functional.embedding(tokens, weight, padding_idx=-1)
    assert torch.equal(found, expected)
    (found.square() + expected.square()).sum().backward()
    optimizer.step()
    assert_close(problem.weight - head.get_weight(), weight.grad)
    with pytest.raises(ValueError, match="padding_idx is 20"):
        ShardedEmbedding(head, padding_idx=20)


@pytest.mark.parametrize("equal", [False, True], ids=["random", "equal"])
def test_a_large_backward_pass_is_exact_and_repeats_bit_for_bit(equal):
    torch.manual_seed(0)
    tokens = torch.randint(1 if equal else 50_000, (1024, 160), device=DEVICE)
    width = 300 if DEVICE.type == "cuda" else 20
    upstream = torch.rand(1024, 160, width, device=DEVICE)
    head = ShardedSoftmaxHead(50_000, width, device=DEVICE)
    first, second = (
        torch.autograd.grad(ShardedEmbedding(head)(tokens), head.weight, upstream)[0] for _ in "ab"
    )
    assert torch.equal(first, second)
    expected = torch.zeros_like(first, dtype=torch.float64)
    assert_close(first, expected.index_add_(0, tokens.ravel(), upstream.view(-1, width).double()))


def test_a_bad_token_is_named():
    with pytest.raises(ValueError, match="token 9 in row 1"):
        ShardedEmbedding(ShardedSoftmaxHead(9, 4))(torch.tensor([3, 9]))


@pytest.mark.parametrize("cast_later", [False, True])
def test_a_bfloat16_trunk_equals_one_with_a_plain_embedding(cast_later):
    head, tokens = ShardedSoftmaxHead(9, 4, device=DEVICE), on_device([3, 8, 3])
    plain = torch.nn.Embedding.from_pretrained(head.weight.detach().clone(), freeze=False)
    layer = torch.nn.Linear(4, 4, device=DEVICE, dtype=torch.bfloat16)
    if cast_later:
        trunk = torch.nn.Sequential(ShardedEmbedding(head), layer).bfloat16().to(DEVICE)
    else:
        trunk = torch.nn.Sequential(ShardedEmbedding(head, dtype=torch.bfloat16), layer)
    found, expected = trunk(tokens), layer(plain(tokens).bfloat16())
    (found + expected).square().sum().backward()
    assert torch.equal(found, expected) and trunk(tokens[:0]).dtype == torch.bfloat16
    assert_close(head.weight.grad, plain.weight.grad)
