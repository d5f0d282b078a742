"""LAMB and LARS, which scale an array's update by its norms: here, those of all its shards."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.holder import squared_norm
from mpsoftmax.gluon.processes import Processes

nd = mx.nd


class Slot(NamedTuple):
    """One shard's rows of the weight or the bias."""

    index_in_optimizer: int
    weight: Any
    gradient: Any
    state: Any


def lamb(optimizer: Any, slots: Sequence[Slot], processes: Processes) -> None:
    settings = _given(optimizer, "clip_gradient") | {
        name: getattr(optimizer, name)
        for name in ("beta1", "beta2", "epsilon", "bias_correction", "rescale_grad")
    }
    rates, directions = [], []
    for slot in slots:
        lr, wd, step = _count(optimizer, slot)
        rates.append(lr)
        directions.append(
            nd.lamb_update_phase1(
                slot.weight, slot.gradient, *slot.state, t=step, wd=wd, **settings
            )
        )
    norms = _squared_norms(slots, directions, processes).sqrt()
    bounds = _given(optimizer, "lower_bound", "upper_bound")
    for slot, lr, direction in zip(slots, rates, directions, strict=True):
        here = norms.as_in_context(slot.weight.context)
        nd.lamb_update_phase2(
            slot.weight, direction, here[0:1], here[1:2], lr=lr, out=slot.weight, **bounds
        )


def lars(optimizer: Any, slots: Sequence[Slot], processes: Processes) -> None:
    squares = _squared_norms(slots, [slot.gradient for slot in slots], processes)
    for slot in slots:
        ctx, (lr, wd, _) = slot.weight.context, _count(optimizer, slot)
        rates, decays = nd.full((1,), lr, ctx), nd.full((1,), wd, ctx)
        if not optimizer.idx2name.get(slot.index_in_optimizer, "").endswith("bias"):
            here = squares.as_in_context(ctx)
            rates = nd.multi_lars(
                rates, here[0:1], here[1:2], decays, eta=optimizer.eta, eps=optimizer.eps,
                rescale_grad=optimizer.rescale_grad,
            )  # fmt: skip
        settings = _given(optimizer, "clip_gradient")
        settings.update(rescale_grad=optimizer.rescale_grad, num_weights=1, out=slot.weight)
        if slot.state is None:
            nd.preloaded_multi_sgd_update(slot.weight, slot.gradient, rates, decays, **settings)
            continue
        momentum = optimizer.momentum
        if optimizer.momentum_correction and optimizer.last_lr:
            momentum *= optimizer.cur_lr / optimizer.last_lr
        nd.preloaded_multi_sgd_mom_update(
            slot.weight, slot.gradient, slot.state, rates, decays, momentum=momentum, **settings
        )


@contextmanager
def one_momentum_correction(optimizer: Any) -> Iterator[None]:
    """Within this step, LARS compares every array's learning rate with the last step's.

    Left alone it compares with the last call's, so it corrects only the first four arrays of the
    first device, and the devices' copies of a trunk drift apart.
    """
    if not isinstance(optimizer, mx.optimizer.LARS):
        yield
        return
    last_lr, stock = optimizer.cur_lr, optimizer._get_lrs

    def get_lrs(indices: Sequence[int]) -> Any:
        optimizer.cur_lr = last_lr
        return stock(indices)

    optimizer._get_lrs = get_lrs
    try:
        yield
    finally:
        del optimizer._get_lrs


def _given(optimizer: Any, *names: str) -> dict[str, Any]:
    """MXNet's optimizers take both None and 0 for no bound, and its operators take neither."""
    return {name: getattr(optimizer, name) for name in names if getattr(optimizer, name)}


def _count(optimizer: Any, slot: Slot) -> tuple[float, float, int]:
    """Count an update, and give its learning rate, weight decay and number."""
    index = slot.index_in_optimizer
    optimizer._set_current_context(slot.weight.context.device_id)
    optimizer._update_count(index)
    return optimizer._get_lr(index), optimizer._get_wd(index), optimizer._index_update_count[index]


def _squared_norms(slots: Sequence[Slot], others: Sequence[Any], processes: Processes) -> Any:
    """(2,): of the whole weight, and of the array whose shards are `others`."""
    return processes.total([
        nd.concat(squared_norm(slot.weight), squared_norm(other), dim=0)
        for slot, other in zip(slots, others, strict=True)
    ])  # fmt: skip
