"""The trainer gives a norm's fixed scale a gradient array, and must still give Gluon's result."""

import numpy as np
import pytest

from mpsoftmax import ShardedTrainer
from mpsoftmax.gluon.compat import mx
from tests.reference import assert_close

nn = mx.gluon.nn
CTX = [mx.cpu(0), mx.cpu(1)]


def make_net(scale):
    net = nn.HybridSequential()
    net.add(nn.Dense(6, in_units=4, use_bias=False), nn.BatchNorm(scale=scale, in_channels=6))
    net.add(nn.Dense(3, in_units=6))
    net.initialize(ctx=CTX)
    for layer in (net[0], net[2]):
        layer.weight.set_data(mx.nd.array(np.random.default_rng(0).normal(size=layer.weight.shape)))
    net[1].gamma.grad_req = "null"
    net.hybridize(static_alloc=True, static_shape=True)
    return net


def train(net, trainer, steps):
    for step in steps:
        xs = np.random.default_rng(step).normal(size=(len(CTX), 5, 4))
        with mx.autograd.record():
            losses = [(net(mx.nd.array(x, ctx)) - 1).square().sum() for x, ctx in zip(xs, CTX)]
        mx.autograd.backward(losses)
        trainer.step(10)


def thaw_the_scale(net):
    net[1].gamma.grad_req = "write"


def freeze_the_shift(net):
    net[1].beta.grad_req = "null"


def cast(net):
    net.cast("float32")


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("change", [thaw_the_scale, freeze_the_shift, cast])
def test_a_static_graph_trains_as_under_gluons_trainer(change, scale):
    found = []
    for kind in (ShardedTrainer, mx.gluon.Trainer):
        net = make_net(scale)
        trainer = kind(net.collect_params(), "sgd", {"wd": 0.1}, update_on_kvstore=False)
        train(net, trainer, range(3))
        change(net)
        train(net, trainer, range(3, 6))
        found.append([p.data(CTX[1]).asnumpy() for p in net.collect_params(".*(t|a)$").values()])
    assert len(found[0]) == 4
    for ours, stock in zip(*found):
        assert_close(ours, stock)


def test_the_array_lasts_from_step_to_step():
    net = make_net(scale=False)
    trainer = ShardedTrainer(net, "sgd")
    train(net, trainer, range(2))
    before = net[1].gamma.data(CTX[1]).grad
    before[:] = np.nan
    train(net, trainer, [2])
    assert np.isfinite(before.asnumpy()).all() and net[1].gamma.grad_req == "null"
