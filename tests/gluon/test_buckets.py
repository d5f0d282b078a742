"""The trainer works on buckets of parameters, and must still do what Gluon's does on each.

These tests use GPUs if there are three.
"""

import copy
import os

import numpy as np
import pytest

from mpsoftmax import ShardedTrainer
from mpsoftmax.gluon import buckets
from mpsoftmax.gluon.adamw import AdamW
from mpsoftmax.gluon.compat import mx

nn = mx.gluon.nn
OPTIMIZERS = {
    "sgd": lambda: mx.optimizer.SGD(learning_rate=0.05, momentum=0.9, wd=0.01),
    "adamw": lambda: AdamW(learning_rate=0.01, wd=0.1),
    "rmsprop": lambda: mx.optimizer.RMSProp(learning_rate=0.01),
}
LIMIT = 0.3
CTX = [(mx.gpu if mx.context.num_gpus() >= 3 else mx.cpu)(number) for number in range(3)]
# TF32 would hide errors below 1e-3. cuBLAS reads this once.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")


@pytest.fixture(autouse=True)
def several_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 10_000)
    monkeypatch.setattr(buckets, "CPU_SMALL_ELEMENTS", 2400)
    monkeypatch.setattr(buckets, "GPU_SMALL_ELEMENTS", 2400)


class Run:
    """With `stock`, Gluon's own trainer and clipping, on the same devices."""

    def __init__(self, optimizer, stock):
        self.ctx, self.stock, self.steps = CTX, stock, 0
        self.net = nn.Sequential()
        for inputs, outputs in ((16, 16), (16, 16), (16, 32)):
            self.net.add(nn.Conv2D(outputs, 3, padding=1, in_channels=inputs, activation="tanh"))
        self.net.add(nn.GlobalAvgPool2D(), nn.Dense(5, in_units=32), nn.Dense(3, in_units=5))
        self.net.initialize(ctx=self.ctx)
        self.parameters = list(self.net.collect_params().values())
        for number, p in enumerate(self.parameters):
            p.set_data(mx.nd.array(np.random.default_rng(number).normal(0, 0.2, p.shape)))
        # Fetched before there is a trainer.
        self.row, self.gradient = (
            self.net[0].weight.data(self.ctx[1])[2],
            self.net[0].bias.list_grad(),
        )
        kind = mx.gluon.Trainer if stock else ShardedTrainer
        options = {} if stock else {"skip_nonfinite": True}
        self.trainer = kind(
            self.parameters, OPTIMIZERS[optimizer](), update_on_kvstore=False, **options
        )

    def images(self, ctx):
        rng = np.random.default_rng([self.steps, ctx.device_id])
        return mx.nd.array(rng.normal(size=(2, 16, 4, 4)), ctx, self.parameters[0].dtype)

    def step(self, layers=6, after_reducing=lambda: None):
        self.steps += 1
        with mx.autograd.record():
            losses = [self.net[:layers](self.images(ctx)).square().sum() for ctx in self.ctx]
        mx.autograd.backward(losses)
        self.trainer.allreduce_grads()
        after_reducing()
        if self.stock:
            fresh = [p for p in self.parameters if p.data(self.ctx[0])._fresh_grad]
            for ctx in self.ctx:
                mx.gluon.utils.clip_global_norm([p.grad(ctx) for p in fresh], LIMIT)
        else:
            assert self.trainer.clip_grad_norm(LIMIT).asscalar() > LIMIT
        self.trainer.update(2, ignore_stale_grad=layers < 6)

    def arrays(self):
        trained = [p for p in self.parameters if p.grad_req != "null"]
        values = [a for p in self.parameters for a in p.list_data()]
        return [a.asnumpy() for a in values + [g for p in trained for g in p.list_grad()]]


def change_multipliers(run, _):
    run.net[1].weight.lr_mult, run.net[1].bias.wd_mult = 0.1, 30
    run.step()
    run.net[1].weight.lr_mult = 1


def freeze_and_thaw(run, _):
    run.net[1].collect_params().setattr("grad_req", "null")
    run.step()
    run.net[1].collect_params().setattr("grad_req", "write")


def accumulate(run, _):
    run.net.collect_params().setattr("grad_req", "add")
    run.step()


def load_parameters(run, path):
    run.net.save_parameters(str(path))
    run.step()
    run.net.load_parameters(str(path))


def use_earlier_arrays(run, _):
    def double():
        for gradient in run.gradient:
            gradient *= 2

    run.row[:] = run.row * 0.5
    run.step(after_reducing=double)


def leave_layers_out(run, _):
    run.step(layers=5)
    run.step(layers=2)


def infer(run, _):
    """oneDNN rearranges a convolution's weight in place."""
    for ctx in run.ctx:
        run.net(run.images(ctx)).wait_to_read()


def initialize_again(run, _):
    run.net[4].bias.initialize(mx.init.Constant(0.1), run.ctx, force_reinit=True)


def assert_same(ours, theirs):
    for mine, stock in zip(ours.arrays(), theirs.arrays(), strict=True):
        assert np.linalg.norm(mine - stock) <= 2e-5 * np.linalg.norm(stock)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    "habit",
    [
        change_multipliers, freeze_and_thaw, accumulate, load_parameters, use_earlier_arrays,
        leave_layers_out, infer, initialize_again,
    ],
)  # fmt: skip
def test_a_change_between_steps_gives_gluons_result(habit, optimizer, tmp_path):
    runs = [Run(optimizer, stock) for stock in (False, True)]
    for run in runs:
        run.step()
        habit(run, tmp_path / "net.params")
        run.step()
        run.step()
    assert_same(*runs)
    assert any(len(bucket.parameters) > 2 for bucket in runs[0].trainer._replicas.buckets())


def test_a_cast_after_the_trainer_was_made_is_seen():
    runs = [Run("sgd", stock) for stock in (False, True)]
    for run in runs:
        run.step()
        run.net.cast("float16")
        run.net.cast("float32")
        run.step()
    assert_same(*runs)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_states_load_into_a_trainer_that_has_gone_on(optimizer, tmp_path):
    straight, rewound = Run(optimizer, False), Run(optimizer, False)
    for run in (straight, rewound):
        run.step()
        run.step(layers=5)
    rewound.net.save_parameters(str(tmp_path / "net"))
    rewound.trainer.save_states(tmp_path / "states")
    rewound.step()
    rewound.net.load_parameters(str(tmp_path / "net"))
    rewound.trainer.load_states(tmp_path / "states")
    rewound.steps = 2
    for run in (straight, rewound):
        run.step()
    assert_same(rewound, straight)


def test_a_model_that_has_been_trained_can_be_copied():
    """Each parameter refers to its trainer, so that is copied along with it."""
    layer = nn.Dense(3, in_units=4)
    layer.initialize()
    trainer = ShardedTrainer(layer, "sgd", {"momentum": 0.9}, skip_nonfinite=True)
    with mx.autograd.record():
        output = layer(mx.nd.ones((2, 4)))
    output.backward()
    trainer.step(2)
    assert (copy.deepcopy(layer).bias.data().asnumpy() == layer.bias.data().asnumpy()).all()


def test_a_thawed_layer_gets_the_same_scheduled_rate_on_every_device():
    run = Run("sgd", False)
    run.trainer.optimizer.lr_scheduler = mx.lr_scheduler.FactorScheduler(1, 0.5, base_lr=0.1)
    run.net[0].collect_params().setattr("grad_req", "null")
    run.step()
    run.net[0].collect_params().setattr("grad_req", "write")
    run.step()
    first, *others = (array.asnumpy() for array in run.net[0].weight.list_data())
    assert all((first == other).all() for other in others)


def test_the_last_layer_with_a_nan_is_named():
    run = Run("sgd", False)
    with mx.autograd.record():
        losses = [run.net(run.images(ctx)).sum() for ctx in run.ctx]
    mx.autograd.backward(losses)
    for parameter in (run.net[0].bias, run.net[2].weight, run.net[1].weight):
        parameter.grad(run.ctx[2])[0] = np.nan
    run.trainer.allreduce_grads()
    run.trainer.clip_grad_norm(LIMIT)
    run.trainer.update(2)
    assert run.trainer.skipped == f"the gradient of {run.net[2].weight.name}"
