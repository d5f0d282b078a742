"""Programs give the same weights on the CUDA engine as on the native one."""

import numpy as np
import pytest
import torch

from tests.gluon.harness import (
    ShardedEmbedding,
    ShardedSoftmaxHead,
    ShardedTrainer,
    backward,
    joined,
    make_head,
    mx,
    split,
    stored_gradient,
)
from tests.reference import SETTINGS, assert_close, dense, make_problem

ARCFACE, BIAS = SETTINGS["arcface"], SETTINGS["bias"]
SGD = {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.01}


def plain(head, trainer, problem, ctx):
    backward(head, problem, ctx)
    trainer.step(4)


def clipped(head, trainer, problem, ctx):
    backward(head, problem, ctx)
    trainer.allreduce_grads()
    assert trainer.clip_grad_norm(0.5).asscalar() > 0.5
    trainer.update(1)


def accumulated(head, trainer, problem, ctx):
    head.collect_params().setattr("grad_req", "add")
    for batch in (5, 9):
        backward(head, make_problem(batch, 50, 16, seed=batch), ctx)
    trainer.step(4)
    head.collect_params().zero_grad()


def two_calls(head, trainer, problem, ctx):
    xs, ys = split(problem.x, ctx), split(problem.y, ctx)
    with mx.autograd.record():
        losses = head(xs, ys) + head([x[:2] * 2 for x in xs], [y[1:3] for y in ys])
    mx.autograd.backward(losses)
    trainer.step(4)


def tied(head, trainer, problem, ctx):
    ys = split(problem.y, ctx)
    with mx.autograd.record():
        losses = head(ShardedEmbedding(head)([y[::-1] for y in ys]), ys)
    mx.autograd.backward(losses)
    trainer.step(4)


def regularised(head, trainer, problem, ctx):
    with mx.autograd.record():
        losses = head(split(problem.x, ctx), split(problem.y, ctx))
        losses += [(p.data() ** 2).sum() for p in head.collect_params(".*weight").values()]
    mx.autograd.backward(losses)
    trainer.step(4)


def edited_before_the_update(head, trainer, problem, ctx):
    backward(head, problem, ctx)
    trainer.allreduce_grads()
    for parameter in head.collect_params().values():
        parameter.data()[:] *= 0.5
    trainer.update(4)


def edited_through_an_earlier_view(head, trainer, problem, ctx):
    rows = [parameter.data()[2:9] for parameter in head.collect_params().values()]
    backward(head, problem, ctx)
    for view in rows:
        view *= 0.5
    trainer.step(4)


def gradient_edited(head, trainer, problem, ctx):
    backward(head, problem, ctx)
    for parameter in head.collect_params().values():
        parameter.grad()[:] *= 3
    trainer.step(4)


def frozen_weight(head, trainer, problem, ctx):
    head.collect_params(".*weight").setattr("grad_req", "null")
    plain(head, trainer, problem, ctx)


def alternating(head, trainer, problem, ctx):
    for step in (plain, regularised, clipped, two_calls):
        step(head, trainer, problem, ctx)
    head.sample_rate = 0.5
    plain(head, trainer, problem, ctx)
    head.sample_rate = 1.0


def assert_engines_agree(step, ctx, optimizer=("sgd", SGD), **options):
    problem, changes = make_problem(8, 50, 16, **options), []
    for engine in ("cuda", "native"):
        head = make_head(problem, ctx, engine=engine, seed=0, **options)
        trainer = ShardedTrainer(head, *optimizer)
        for _ in range(2):
            step(head, trainer, problem, ctx)
        bias = head.get_bias() - problem.bias if head.use_bias else []
        changes.append(np.append(head.get_weight() - problem.weight, bias))
    assert_close(*changes)


@pytest.mark.parametrize(
    "step",
    [
        plain,
        clipped,
        accumulated,
        two_calls,
        tied,
        regularised,
        edited_before_the_update,
        edited_through_an_earlier_view,
        gradient_edited,
        frozen_weight,
        alternating,
    ],
)
def test_programs(step, devices, short_blocks):
    assert_engines_agree(step, devices(2), **(ARCFACE if "edited" in step.__name__ else BIAS))


def test_two_calls_whose_blocks_differ(devices, monkeypatch):
    """The call of eight rows takes 16 classes at a time, and that of two takes 24."""
    monkeypatch.setattr("mpsoftmax.engines.cuda.blocks.CLASS_MULTIPLE", 8)
    monkeypatch.setattr("mpsoftmax.engines.cuda.blocks.WORKSPACE_BYTES", 4416)
    assert_engines_agree(two_calls, devices(1), **BIAS)


@pytest.mark.parametrize("step", [plain, clipped, accumulated, tied, gradient_edited])
def test_sampled_programs(step, devices, short_blocks):
    assert_engines_agree(step, devices(1), sample_rate=0.5, **BIAS)


@pytest.mark.parametrize("rate", [1.0, 0.5])
@pytest.mark.parametrize(
    "optimizer",
    [("sgd", {"wd": 0.1, "clip_gradient": 0.5}), ("nag", SGD), ("adam", {"epsilon": 1e-3})],
    ids=lambda optimizer: optimizer[0],
)
def test_optimizers(optimizer, rate, devices, short_blocks):
    assert_engines_agree(plain, devices(1), optimizer, sample_rate=rate, **BIAS)


def test_the_stock_trainer_on_one_device(devices):
    problem, ctx = make_problem(8, 50, 16), devices(1)
    head = make_head(problem, ctx, engine="cuda", **ARCFACE)
    backward(head, problem, ctx)
    mx.gluon.Trainer(head.collect_params(), "sgd", {"learning_rate": 1.0}).step(1)
    assert_close(problem.weight - head.get_weight(), dense(problem, **ARCFACE).weight)


def test_a_gradient_first_read_after_the_step_raises_and_is_then_kept(devices):
    problem, ctx = make_problem(8, 50, 16), devices(1)
    head = make_head(problem, ctx, engine="cuda", **ARCFACE)
    trainer = ShardedTrainer(head, "sgd", {"learning_rate": 0.0})
    plain(head, trainer, problem, ctx)
    with pytest.raises(RuntimeError, match="between backward and the step"):
        stored_gradient(head)
    plain(head, trainer, problem, ctx)
    assert_close(stored_gradient(head), dense(problem, **ARCFACE).weight)


@pytest.mark.parametrize("options", [{}, {"sample_rate": 0.5}, {"gradient_samples": 4}])
def test_a_nonfinite_step_is_skipped(options, devices):
    problem, ctx = make_problem(8, 50, 16), devices(3)
    head = make_head(problem, ctx, engine="cuda", **ARCFACE, **options)
    trainer = ShardedTrainer(head, "sgd", SGD, skip_nonfinite=True)
    upstream = np.where(np.arange(8) == 5, np.float32(np.inf), problem.upstream)
    plain(head, trainer, problem._replace(upstream=upstream), ctx)
    assert "the head's gradient" in trainer.skipped
    np.testing.assert_array_equal(head.get_weight(), problem.weight)


@pytest.mark.parametrize("spoiled", ["x", "weight"])
def test_a_nan_that_only_ignored_rows_meet_skips_the_step(spoiled, devices):
    problem, ctx = make_problem(8, 50, 16), devices(3)
    problem.y[:], getattr(problem, spoiled)[-1, 0] = -1, np.nan
    head = make_head(problem, ctx, engine="cuda", ignore_index=-1, **ARCFACE)
    trainer = ShardedTrainer(head, "sgd", SGD, skip_nonfinite=True)
    # As under AMP without `skip_nonfinite`, only the gradient is left to show it.
    head._store.monitor = None
    plain(head, trainer, problem, ctx)
    assert "the head's gradient" in trainer.skipped
    np.testing.assert_array_equal(head.get_weight(), problem.weight)


def test_the_guard_adds_no_product(devices, operators):
    problem, ctx, counts = make_problem(8, 50, 16), devices(2), []
    for skip in (False, True):
        head = make_head(problem, ctx, engine="cuda", **ARCFACE)
        operators.clear()
        plain(head, ShardedTrainer(head, "sgd", SGD, skip_nonfinite=skip), problem, ctx)
        counts.append(sum("gemm" in name for name, _ in operators))
    assert counts == [3 * len(ctx)] * 2


def test_float16_embeddings_get_float16_products(devices, monkeypatch):
    problem, ctx, products, dot = make_problem(8, 50, 16), devices(1), [], mx.nd.dot
    monkeypatch.setattr(
        mx.nd, "dot", lambda a, *r, **k: products.append(a.dtype) or dot(a, *r, **k)
    )
    head = make_head(problem, ctx, engine="cuda", **ARCFACE)
    half = problem._replace(x=problem.x.astype("float16"))
    losses = joined(head(split(half.x, ctx), split(half.y, ctx)))
    assert products == [np.float16]
    assert_close(losses, dense(half, **ARCFACE).losses, 1e-3)


@pytest.mark.parametrize("rate", [1.0, 0.5])
@pytest.mark.parametrize("step", [plain, clipped, accumulated])
def test_programs_with_sub_centers(step, rate, devices, short_blocks):
    assert_engines_agree(step, devices(2), sample_rate=rate, sub_centers=3, **ARCFACE)


def test_pytorch_and_the_symbol_form_refuse_it(devices):
    from mpsoftmax.torch import ShardedSoftmaxHead as TorchHead

    with pytest.raises(ValueError, match="engine='cuda' is for MXNet Gluon"):
        TorchHead(9, 16, engine="cuda")(torch.ones(2, 16), torch.arange(2))
    head = ShardedSoftmaxHead(9, 16, devices(1), engine="cuda")
    with pytest.raises(ValueError, match="does not support engine='cuda'"):
        head.symbol(mx.sym.var("data"), mx.sym.var("label"))


def test_auto_says_once_that_the_kernels_do_not_load(devices, monkeypatch):
    from mpsoftmax.gluon import engine_choice

    def refuse(*_):
        raise mx.MXNetError("Traceback\nCUDA Driver: unsupported PTX version")

    assert ShardedSoftmaxHead(9, 16, devices(1)).engine == "cuda"
    monkeypatch.setattr(engine_choice.NDArrayOps, "compile_kernel", refuse)
    monkeypatch.setattr(engine_choice, "_kernel_failure", engine_choice._kernel_failure.__wrapped__)
    with pytest.warns(UserWarning, match="unsupported PTX version") as caught:
        assert [ShardedSoftmaxHead(9, 16, devices(1)).engine for _ in "ab"] == ["native"] * 2
    assert len(caught) == 1
    with pytest.raises(ValueError, match="could not be compiled or loaded"):
        ShardedSoftmaxHead(9, 16, devices(1), engine="cuda")
