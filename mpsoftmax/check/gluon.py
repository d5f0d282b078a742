"""The checks of the Gluon head, as a block and as a Symbol."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from mpsoftmax import ShardedSoftmaxHead, ShardedTrainer
from mpsoftmax.check.dense import (
    CASES,
    DRAWS,
    DRAWS_NAME,
    Problem,
    Step,
    errors,
    make_problem,
    mean_step,
)
from mpsoftmax.gluon.compat import mx
from mpsoftmax.run.devices import Devices


def check(engine: str, devices: Devices) -> dict[str, list[float]]:
    ctx = [(mx.gpu if devices.on_gpu else mx.cpu)(number) for number in range(devices.count)]
    problem, report = make_problem(len(ctx)), {}
    for label, engine_options in _engines(engine, problem, ctx).items():
        for name, options in CASES.items():
            head = _head(problem, ctx, **engine_options, **options)
            if label == "native" and "memory_budget" not in options:
                found = _symbol_step(head, problem, ctx)
                report[f"{name} (Symbol)"] = errors(found, problem, options)
            report[f"{name} ({label})"] = errors(_block_step(head, problem, ctx), problem, options)
        head = _head(problem, ctx, **engine_options, **DRAWS)
        found = mean_step(partial(_block_step, head, problem, ctx))
        report[f"{DRAWS_NAME} ({label})"] = errors(found, problem, DRAWS)
    return report


def _head(problem: Problem, ctx: list[Any], **options: Any) -> ShardedSoftmaxHead:
    head = ShardedSoftmaxHead(len(problem.weight), problem.x.shape[1], ctx, **options)
    head.initialize()
    head.set_weight(problem.weight)
    return head


def _engines(asked: str, problem: Problem, ctx: list[Any]) -> dict[str, dict[str, str]]:
    """Head options, by their label in the report. "auto" tries each engine that it could choose."""
    chosen = _head(problem, ctx, engine=asked).engine
    engines = {name: {"engine": name} for name in ("native" if asked == "auto" else asked, chosen)}
    if chosen == "cuda":
        engines["cuda, float16"] = {"engine": "cuda", "compute_dtype": "float16"}
    return engines


def _joined(parts: Any) -> np.ndarray:
    return np.concatenate([part.asnumpy() for part in parts])


def _block_step(head: ShardedSoftmaxHead, problem: Problem, ctx: list[Any]) -> Step:
    head.set_weight(problem.weight)
    xs, ys = (
        [mx.nd.array(part, c, part.dtype) for part, c in zip(np.array_split(array, len(ctx)), ctx)]
        for array in problem[:2]
    )
    for x in xs:
        x.attach_grad()
    with mx.autograd.record():
        losses = head(xs, ys)
    mx.autograd.backward(losses)
    ShardedTrainer(head, "sgd", {"learning_rate": 1.0, "momentum": 0.9}).step(1)
    return Step(_joined(losses), _joined(x.grad for x in xs), problem.weight - head.get_weight())


def _symbol_step(head: ShardedSoftmaxHead, problem: Problem, ctx: list[Any]) -> Step:
    loss = mx.sym.MakeLoss(head.symbol(mx.sym.var("data"), mx.sym.var("label")))
    shapes = {"data": problem.x.shape, "label": problem.labels.shape}
    graph = loss.simple_bind(ctx[0], group2ctx=head.group2ctxs, **shapes)
    graph.copy_params_from({name: p.data() for name, p in head.collect_params().items()})
    losses = graph.forward(is_train=True, data=problem.x, label=problem.labels)
    graph.backward()
    weight_gradient = _joined(graph.grad_dict[name] for name in head.collect_params())
    return Step(_joined(losses), graph.grad_dict["data"].asnumpy(), weight_gradient)
