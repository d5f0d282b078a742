import copy
import math

import pytest
import torch

from mpsoftmax.torch import AdaFace, ShardAdamW, ShardedSoftmaxHead, ShardSGD, StepGuard, guard
from tests.torch.harness import DEVICE, ENGINES

SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}
OPTIMIZERS = {
    "fused sgd": lambda t, h: [torch.optim.SGD(t, fused=True, **SGD), ShardSGD(h, **SGD)],
    "fused adamw": lambda t, h: [torch.optim.AdamW(t, fused=True), ShardAdamW(h)],
    "mixed": lambda t, h: [torch.optim.RMSprop(t), ShardSGD(h, **SGD)],
    "stock": lambda t, h: [torch.optim.Adam([*t, *h.parameters()])],
}


class Training:
    def __init__(self, kind, engine="native", scaler=None, wrap=lambda trunk: trunk, seed=0):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(5, 16), torch.nn.BatchNorm1d(16), torch.nn.Linear(16, 16)]
        self.trunk = torch.nn.Sequential(*layers).to(DEVICE)
        self.head = ShardedSoftmaxHead(37, 16, margin=AdaFace(), engine=engine, device=DEVICE)
        self.optimizers = OPTIMIZERS[kind](list(self.trunk.parameters()), self.head)
        self.scaler = scaler or torch.amp.GradScaler(DEVICE.type, enabled=False)
        self.guard = StepGuard(
            [self.trunk, self.head], self.optimizers, scaler=scaler, clip=self.clip
        )
        self.forward, self.seed = wrap(self.trunk), seed

    def clip(self):
        torch.nn.utils.clip_grad_norm_(self.trunk.parameters(), 1)

    def passes(self, number, fault=None):
        generator = torch.Generator().manual_seed(100 * self.seed + number)
        x = torch.randn(8, 5, generator=generator).to(DEVICE)
        y = torch.randint(37, (8,), generator=generator).to(DEVICE)
        x[0, 0] = {"input": math.nan, "variance": 1e30}.get(fault, x[0, 0])
        spoiled = {"gradient": self.trunk[1].bias, "head": self.head.weight}.get(fault)
        hook = spoiled is not None and spoiled.register_hook(lambda gradient: gradient / 0)
        loss = self.head(self.forward(x), y) + (math.inf if fault == "loss" else 0)
        self.scaler.scale(loss).backward()
        if hook:
            hook.remove()
        return loss

    def step(self, number, fault=None):
        self.guard.step(lambda: self.passes(number, fault))
        return self.guard.skipped

    def plain_step(self, number):
        self.passes(number)
        self.clip()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def state(self):
        states = [optimizer.state_dict()["state"] for optimizer in self.optimizers]
        return copy.deepcopy([self.trunk.state_dict(), self.head.state_dict(), *states])


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


CAUSES = {
    "input": "the statistics of Sequential.1",
    "variance": "the statistics of Sequential.1",
    "loss": "the loss",
    "gradient": "the gradient of Sequential.1.bias",
}


@pytest.mark.parametrize(
    ("kind", "engine"),
    [
        *((kind, "native") for kind in OPTIMIZERS),
        *((f"fused {k}", ENGINES[1]) for k in ("sgd", "adamw")),
    ],
)
def test_bad_steps_leave_no_trace_and_good_ones_are_the_plain_steps(kind, engine):
    guarded, plain = Training(kind, engine), Training(kind, engine)
    for number, (fault, cause) in enumerate(CAUSES.items()):
        assert guarded.step(9, fault) == cause
        assert_same(guarded.state(), plain.state())
        assert guarded.step(number) is None
        plain.plain_step(number)
    assert_same(guarded.state(), plain.state())


def test_a_stored_gradient_of_the_head_is_checked():
    assert Training("stock").step(0, "head") == "the gradient of ShardedSoftmaxHead.weight"


@pytest.mark.parametrize("kind", ["fused sgd", "stock"])
def test_a_scaler_backs_off_for_a_skipped_step_only(kind):
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=1024)
    scaled, plain = Training(kind, scaler=scaler), Training(kind)
    for number, fault in enumerate(["gradient", "loss"]):
        assert scaled.step(9, fault) == CAUSES[fault]
        assert scaled.step(number) is None
        assert scaler.get_scale() == 512 >> number
        plain.plain_step(number)
    assert_same(scaled.state(), plain.state())


def test_fused_optimizers_do_not_read_the_verdict(monkeypatch):
    training = Training("fused sgd")
    training.step(0)
    before = training.state()
    monkeypatch.setattr(guard.Verdict, "_rows", property(lambda self: pytest.fail("it waited")))
    training.guard.step(lambda: training.passes(1, "input"))
    assert_same(training.state(), before)


def test_misuse_is_refused():
    training = Training("mixed")
    with pytest.raises(ValueError, match="none of the given modules"):
        StepGuard(training.trunk, training.optimizers)
    with pytest.raises(TypeError, match="must return the loss"):
        training.guard.step(lambda: None)
