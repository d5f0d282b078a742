"""A head remembers its last kind of call. That must never show in the next one."""

import copy

import pytest
import torch

from mpsoftmax.torch import CosFace, ShardSGD
from mpsoftmax.torch.step import recompute
from tests.reference import SETTINGS, assert_close, dense, make_problem
from tests.torch.harness import DEVICE, make_head, on_device

PROBLEM = make_problem(6, 40, 16)


def head_in_a_loop(name="arcface", **options):
    head = make_head(PROBLEM, engine="native", seed=0, **SETTINGS[name] | options)
    x, y = on_device(PROBLEM.x, requires_grad=True), on_device(PROBLEM.y)
    for _ in range(2):
        head(x, y)
    return head, x, y


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda head, x, y: head(x[:, :8], y), ValueError, "16"),
        (lambda head, x, y: head(x, y[:5]), ValueError, "labels"),
        (lambda head, x, y: head(x.long(), y), TypeError, "floating-point"),
        (lambda head, x, y: head(x, y.bool()), TypeError, "bool"),
        (lambda head, x, y: head(x, y.to("meta")), ValueError, "labels are on meta"),
        (lambda head, x, y: head(x, y.tolist()), TypeError, "not list"),
        (lambda head, x, y: head(x, y, "max"), ValueError, "reduction"),
    ],
)
def test_bad_input_after_good_calls_raises_each_time(call, error, message):
    head, x, y = head_in_a_loop()
    for _ in range(2):
        with pytest.raises(error, match=message):
            call(head, x, y)
    assert_close(head(x, y).detach(), dense(PROBLEM, **SETTINGS["arcface"]).losses.mean())


def under_autocast(head, x, y):
    with torch.autocast(DEVICE.type, torch.bfloat16):
        return head(x, y)


def with_another_margin(head, x, y):
    head.margin = CosFace()
    return head(x, y)


@pytest.mark.parametrize(
    "call",
    [
        under_autocast,
        with_another_margin,
        lambda head, x, y: head(x[:4], y[:4]),
        lambda head, x, y: head(x.detach(), y),
        lambda head, x, y: head(x.bfloat16(), y),
        lambda head, x, y: head(x, y.float()),
        lambda head, x, y: head(x, y, "sum"),
        lambda head, x, y: head.scores(x, y).others,
        lambda head, x, y: head.eval()(x, y),
        lambda head, x, y: head.requires_grad_(False)(x, y),
    ],
)
def test_another_kind_of_call_gives_what_a_new_head_gives(call):
    used, x, y = head_in_a_loop(sample_rate=0.5)
    results = []
    for head in (used, copy.deepcopy(used)):
        x.grad, loss = None, call(head, x, y)
        loss.sum().backward()
        results.append([loss, x.grad, head.weight.grad])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_fixed_batch_draws_the_same_samples_inside_and_outside_a_graph(monkeypatch):
    def train(captured_step):
        head, x, y = head_in_a_loop(sample_rate=0.4, fixed_batch=True)
        optimizer, losses = ShardSGD(head, 0.1), []
        for step in range(12):
            monkeypatch.setattr(recompute, "capturing", lambda _, now=step: now == captured_step)
            losses.append(head(x, y))
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses)

    assert torch.equal(train(captured_step=1), train(captured_step=None))
