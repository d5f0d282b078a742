"""Runs a `Problem` through the Gluon head."""

import numpy as np
import pytest

pytest.importorskip("mpsoftmax.gluon.compat")

from mpsoftmax import ShardedEmbedding, ShardedSoftmaxHead, ShardedTrainer
from mpsoftmax.gluon.compat import mx
from tests.reference import Outcome

__all__ = ["ShardedEmbedding"]

ENGINES = ["native", "triton"]


def cpus(count):
    return [mx.cpu(i) for i in range(count)]


def split(array, ctx, sizes=None):
    parts = np.array_split(array, len(ctx) if sizes is None else np.cumsum(sizes)[:-1])
    return [mx.nd.array(part, c, dtype=array.dtype) for part, c in zip(parts, ctx)]


def joined(parts):
    return np.concatenate([part.asnumpy() for part in parts if part.size])


def make_head(problem, ctx, bias=False, **options):
    shape = (len(problem.weight), problem.weight.shape[-1])
    head = ShardedSoftmaxHead(*shape, ctx=ctx, use_bias=bias, **options)
    head.initialize()
    head.set_weight(problem.weight)
    if bias:
        head.set_bias(problem.bias)
    return head


def backward(head, problem, ctx, sizes=None, loss=None):
    """The losses and the embeddings' gradient. `loss` is a function of two scores."""
    xs = split(problem.x, ctx, sizes)
    for x in xs:
        x.attach_grad()
    with mx.autograd.record():
        ys = split(problem.y, ctx, sizes)
        losses = [loss(*scores[:2]) for scores in head.scores(xs, ys)] if loss else head(xs, ys)
    mx.autograd.backward(losses, split(problem.upstream, ctx, sizes))
    return joined(losses), joined([x.grad for x in xs])


def stored_gradient(head, role="weight"):
    return joined([p.grad() for p in head.collect_params(f".*_{role}").values()])


def run(problem, shards, sizes=None, loss=None, **options):
    """The weights' gradients are read off a step, whose large rate keeps their precision."""
    ctx, rate = cpus(shards), 2.0**20
    head = make_head(problem, ctx, **options)
    losses, x_gradient = backward(head, problem, ctx, sizes, loss)
    ShardedTrainer(head, "sgd", {"learning_rate": rate}).step(1)
    bias = None if problem.bias is None else (problem.bias - head.get_bias()) / rate
    return Outcome(losses, x_gradient, (problem.weight - head.get_weight()) / rate, bias)
