"""A Shard optimizer goes on when PyTorch replaces its head's parameters."""

import copy

import pytest
import torch

from mpsoftmax.torch import (
    ShardAdamW,
    ShardedSoftmaxHead,
    ShardSGD,
    load_optimizer,
    save_optimizer,
)
from tests.reference import make_problem
from tests.torch.harness import DEVICE, on_device

OPTIMIZERS = {"sgd": lambda head: ShardSGD(head, 0.1, 0.9), "adamw": ShardAdamW}
pytestmark = pytest.mark.parametrize("kind", OPTIMIZERS)


def start(kind, device=DEVICE):
    head = ShardedSoftmaxHead(50, 16, bias=True, seed=0, device=device)
    return head, OPTIMIZERS[kind](head)


def train(head, optimizer, steps):
    for step in steps:
        batch = make_problem(8, 50, 16, seed=step)
        head(on_device(batch.x), on_device(batch.y)).backward()
        optimizer.step()
    return copy.deepcopy((head.state_dict(), optimizer.state_dict()))


def assert_as_if_never_stopped(kind, weights, state):
    expected_weights, expected_state = train(*start(kind), range(4))
    assert len(expected_state["state"]) == 2
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    torch.testing.assert_close(state["state"], expected_state["state"], rtol=0, atol=0)


@pytest.mark.parametrize("from_files", [False, True])
@pytest.mark.parametrize(("device", "assign"), [(DEVICE, True), ("meta", True), ("meta", False)])
def test_a_resumed_run_keeps_its_momentum(kind, device, assign, from_files, tmp_path):
    head, optimizer = start(kind)
    weights, state = train(head, optimizer, range(2))
    save_optimizer(head, optimizer, tmp_path / "optimizer")

    head, optimizer = start(kind, device)
    if not assign:
        head.to_empty(device=DEVICE)
    head.load_state_dict(weights, assign=assign)
    if from_files:
        load_optimizer(head, optimizer, tmp_path / "optimizer")
    else:
        optimizer.load_state_dict(state)
    assert_as_if_never_stopped(kind, *train(head, optimizer, range(2, 4)))


@pytest.mark.parametrize("copied", [False, True])
def test_state_that_exists_moves_to_the_new_parameters(kind, copied):
    head, optimizer = start(kind)
    weights, _ = train(head, optimizer, range(2))
    if copied:
        head, optimizer = copy.deepcopy((head, optimizer))
    head.load_state_dict(weights, assign=True)
    assert_as_if_never_stopped(kind, *train(head, optimizer, range(2, 4)))


def test_state_is_not_loaded_onto_the_meta_device(kind):
    _, state = train(*start(kind), range(2))
    with pytest.raises(ValueError, match="meta device"):
        start(kind, "meta")[1].load_state_dict(state)
