"""Things that people do with any Gluon layer give the dense model's result, or a clear error."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from mpsoftmax import repair_prelu
from mpsoftmax.gluon.prelu import prelu
from tests.gluon.harness import (
    ShardedSoftmaxHead,
    ShardedTrainer,
    backward,
    cpus,
    joined,
    make_head,
    mx,
    split,
    stored_gradient,
)
from tests.gluon.models import Model
from tests.reference import SETTINGS, assert_close, dense, make_problem

nn, ARCFACE, CTX = mx.gluon.nn, SETTINGS["arcface"], cpus(3)
PROBLEM = make_problem(9, 90, 16)
RATES = pytest.mark.parametrize("rate", [1.0, 0.5])


def started(rate, ctx=CTX, request="write", **options):
    head = make_head(PROBLEM, ctx, sample_rate=rate, seed=0, **ARCFACE, **options)
    head.collect_params().setattr("grad_req", request)
    return head, list(head.collect_params().values())


def expected_gradient(found):
    """Over the classes that `found` shows were sampled."""
    return dense(PROBLEM, rows=np.flatnonzero(found.any(1)), **ARCFACE).weight


def halve(array):
    array[:] = array * 0.5


# Each fetches something from a shard's parameter before the pass, and writes after it.
WRITES = {
    "set_weight": (lambda p: None, lambda head, _: head.set_weight(PROBLEM.weight * 0.5)),
    "set_data": (lambda p: (p, p.data() * 0.5), lambda _, kept: kept[0].set_data(kept[1])),
    "data": (lambda p: p, lambda _, p: halve(p.data())),
    "earlier array": (lambda p: p.data(), lambda _, array: halve(array)),
    "earlier list": (lambda p: p.list_data(), lambda _, arrays: halve(arrays[0])),
    "earlier view": (lambda p: p.data().reshape(-1)[16:200], lambda _, view: halve(view)),
    "detached": (lambda p: p.data().detach(), lambda _, view: view.__imul__(0.5)),
}


@RATES
@pytest.mark.parametrize("write", WRITES)
def test_weights_written_before_the_step_take_the_backward_passes_gradient(write, rate):
    head, parameters = started(rate, memory_budget=0)
    fetch, change = WRITES[write]
    fetched = fetch(parameters[1])
    backward(head, PROBLEM, CTX)
    change(head, fetched)
    written = head.get_weight()
    assert (written != PROBLEM.weight).any()
    ShardedTrainer(head, "sgd", {"learning_rate": 1024}).step(1)
    applied = (written - head.get_weight()) / 1024
    assert_close(applied, expected_gradient(applied))


def test_the_triton_engine_refuses_weights_that_were_set_before_the_step():
    head, _ = started(1.0, engine="triton")
    trainer = ShardedTrainer(head, "sgd")
    backward(head, PROBLEM, CTX)
    head.set_weight(PROBLEM.weight * 0.5)
    with pytest.raises(RuntimeError, match="set them after it"):
        trainer.step(1)
    backward(head, PROBLEM, CTX)
    trainer.step(1)


def test_a_shards_arrays_are_ordinary_ndarrays():
    head, (parameter, *_) = started(1.0)
    backward(head, PROBLEM, CTX)
    for array in (parameter.data(), parameter.grad()):
        copy = mx.nd.zeros(array.shape)
        copy[:] = array
        for other in (copy, mx.nd.array(array), pickle.loads(pickle.dumps(array))):
            assert other.asnumpy().any() and (other.asnumpy() == array.asnumpy()).all()


@pytest.mark.parametrize("request_", ["write", "add"])
def test_a_sampled_gradient_that_was_read_outlasts_the_step(request_):
    head, _ = started(0.5, request=request_)
    backward(head, PROBLEM, CTX)
    before = stored_gradient(head)
    ShardedTrainer(head, "sgd").step(1)
    assert_close(stored_gradient(head), expected_gradient(before))


def test_a_sampled_gradient_that_was_not_stored_is_neither_zeros_nor_added_to():
    head, parameters = started(0.5, request="add")
    trainer = ShardedTrainer(head, "sgd")
    backward(head, PROBLEM, CTX)
    trainer.step(1)
    with pytest.raises(RuntimeError, match="between backward and the step"):
        stored_gradient(head)
    for parameter in parameters:
        parameter.grad()[:] = 0
    backward(head, PROBLEM, CTX)
    trainer.step(1)
    head.collect_params().zero_grad()
    backward(head, PROBLEM, CTX)
    trainer.step(1)
    backward(head, PROBLEM, CTX)
    with pytest.raises(RuntimeError, match=r"call zero_grad\(\) after each step"):
        trainer.step(1)


def test_a_loss_on_a_sampled_heads_weights_is_refused():
    head, parameters = started(0.5)
    with mx.autograd.record():
        losses = head(split(PROBLEM.x, CTX), split(PROBLEM.y, CTX))
        losses.append(parameters[1].data().square().sum())
    mx.autograd.backward(losses)
    with pytest.raises(RuntimeError, match="shard1 directly"):
        ShardedTrainer(head, "sgd").step(1)


@pytest.mark.parametrize("ignore_stale_grad", [False, True])
def test_gluons_trainer_trains_a_sampled_head(ignore_stale_grad):
    head, parameters = started(0.5, cpus(1))
    trainer = mx.gluon.Trainer(parameters, "sgd", {"learning_rate": 1024})
    for _ in range(2):
        head.set_weight(PROBLEM.weight)
        backward(head, PROBLEM, cpus(1))
        trainer.step(1, ignore_stale_grad)
        applied = (PROBLEM.weight - head.get_weight()) / 1024
        assert_close(applied, expected_gradient(applied))


def test_a_loss_scale_of_another_trainer_is_refused():
    # In a process of its own, since `amp.init` cannot be undone.
    program = """if True:
        from tests.gluon.models import *
        from mxnet.contrib import amp
        amp.init()
        model, other = Model(2, trunk=HalfTrunk), mx.gluon.Trainer(Model(1).trunk.params, "sgd")
        amp.init_trainer(other)
        model.backward(*batch(0), objective=lambda l: amp.scale_loss(l, other).__enter__())
        model.trainer.step(1)"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "RuntimeError: AMP scales the loss for another trainer" in ended.stderr


def test_numpy_mode_is_refused_by_name():
    head, _ = started(1.0)
    xs, ys = split(PROBLEM.x, CTX), split(PROBLEM.y, CTX)
    uses = (lambda: ShardedSoftmaxHead(9, 4), lambda: head(xs, ys), lambda: head.predict(xs))
    with mx.util.np_shape(True), mx.util.np_array(True):
        for use in (*uses, lambda: ShardedTrainer(head, "sgd")):
            with pytest.raises(RuntimeError, match=r"npx\.reset_np"):
                use()


def test_a_head_without_ctx_does_not_ignore_where_the_model_goes(tmp_path):
    head, file = ShardedSoftmaxHead(9, 4), str(tmp_path / "head.params")
    with pytest.raises(ValueError, match=r"pass ctx=\[cpu\(0\), cpu\(1\), cpu\(2\)\]"):
        head.initialize(ctx=CTX)
    head.initialize(ctx=mx.cpu())
    head.save_parameters(file)
    for move in (head.collect_params().reset_ctx, lambda ctx: head.load_parameters(file, ctx)):
        with pytest.raises(ValueError, match="made without ctx"):
            move(CTX)


def test_labels_may_stay_in_numpy():
    head, _ = started(1.0)
    losses = head(split(PROBLEM.x, CTX), np.array_split(PROBLEM.y, len(CTX)))
    assert_close(joined(losses), dense(PROBLEM, **ARCFACE).losses)
    with pytest.raises(ValueError, match="label 90 in row 0"):
        head(split(PROBLEM.x, CTX), np.array_split(PROBLEM.y * 0 + 90, len(CTX)))


class TestStatesFile:
    def trained(self):
        return Model(2, "adam").train(range(2))

    def test_it_replaces_an_earlier_directory_and_loads_on_other_devices(self, tmp_path):
        model, path = self.trained(), tmp_path / "epoch1.states"
        model.trainer.save_states(tmp_path / "directory")
        (tmp_path / "directory").rename(path)
        resumed = [Model(3, "adam") for _ in range(2)]
        resumed[0].trainer.load_states(path)
        model.trainer.save_states(str(path))
        assert path.is_file() and list(tmp_path.iterdir()) == [path]
        resumed[1].trainer.load_states(str(path))
        np.testing.assert_equal(*(one.train([2]).everything() for one in resumed))
        assert resumed[1].trainer.optimizer.num_update == 3

    def test_a_directory_with_other_files_keeps_them(self, tmp_path):
        (path := tmp_path / "epoch1.states").mkdir()
        (path / "notes.txt").write_text("mine")
        self.trained().trainer.save_states(path)
        assert (path / "notes.txt").read_text() == "mine" and (path / "trainer.json").is_file()

    def test_gluons_own_pickle_is_not_opened(self, tmp_path):
        (path := tmp_path / "stock.states").write_bytes(pickle.dumps({}))
        with pytest.raises(ValueError, match=r"stock\.states is damaged, or not a ShardedTrainer"):
            self.trained().trainer.load_states(path)


class TestPReLU:
    SLOPES = np.array([0.1, 0.5, -0.3], "float32")

    def net(self, imported=False):
        net = nn.HybridSequential()
        net.add(nn.PReLU(mx.init.Constant(self.SLOPES), in_channels=3), nn.Activation("tanh"))
        net.initialize()
        net.hybridize()
        if not imported:
            return net
        graph = json.loads(net(mx.sym.var("data")).tojson())
        symbol = mx.sym.load_json(json.dumps(graph))
        return mx.gluon.SymbolBlock(
            symbol, mx.sym.var("data", dtype="float32"), net.collect_params()
        )

    def backward(self, net, shape):
        x = np.random.default_rng(0).normal(size=shape).astype("float32")
        x[0] = 0
        (ours := mx.nd.array(x)).attach_grad()
        with mx.autograd.record():
            y = net(ours)
        y.backward()
        return x, y, ours.grad

    def expected(self, x):
        x, slopes = (torch.tensor(a).double().requires_grad_() for a in (x, self.SLOPES))
        y = torch.nn.functional.prelu(x, slopes).tanh()
        return y.detach(), *torch.autograd.grad(y.sum(), (x, slopes))

    @pytest.mark.parametrize("imported", [False, True])
    @pytest.mark.parametrize("shape", [(5, 3), (4, 3, 2, 5)])
    def test_the_repair_gives_the_right_gradients(self, shape, imported):
        net = self.net(imported)
        self.backward(net, shape)
        repair_prelu(net)
        x, *found = self.backward(net, shape)
        (slopes,) = net.collect_params().values()
        for ours, theirs in zip([*found, slopes.grad()], self.expected(x), strict=True):
            assert_close(ours.asnumpy(), theirs.numpy())
        ShardedTrainer([net, net.collect_params()], "sgd").step(1)

    def test_the_fused_form_is_right_on_whatever_device_there_is(self):
        ctx = mx.gpu() if mx.context.num_gpus() else mx.cpu()
        x = np.random.default_rng(0).normal(size=(4, 3, 2, 5)).astype("float32")
        arrays = [mx.nd.array(a, ctx) for a in (x, self.SLOPES)]
        gradients = dict(zip("xa", (mx.nd.zeros_like(array) for array in arrays)))
        symbol = prelu(mx.sym, mx.sym.var("x"), mx.sym.var("a"), ndim=4).tanh()
        bound = symbol.bind(ctx, dict(zip("xa", arrays)), gradients)
        (y,) = bound.forward(is_train=True)
        bound.backward(mx.nd.ones_like(y))
        for ours, theirs in zip([y, *gradients.values()], self.expected(x), strict=True):
            assert_close(ours.asnumpy(), theirs.numpy())

    @pytest.mark.parametrize(("imported", "loose"), [(False, False), (True, False), (False, True)])
    def test_the_trainer_names_it(self, imported, loose):
        net = self.net(imported)
        trainer = ShardedTrainer(net.collect_params() if loose else net, "sgd")
        self.backward(net, (5, 3))
        with pytest.raises(RuntimeError, match=r"prelu\d+_alpha .*mpsoftmax\.repair_prelu"):
            trainer.step(1)

    def test_the_trainer_takes_it_where_its_gradient_is_right(self):
        net = self.net()
        net.hybridize(False)
        x, *_ = self.backward(net, (5, 3))
        ShardedTrainer([net, net.collect_params()], "sgd", {"learning_rate": 1}).step(1)
        assert_close(self.SLOPES - net[0].alpha.data().asnumpy(), self.expected(x)[2].numpy())
