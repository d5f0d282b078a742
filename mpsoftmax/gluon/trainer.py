"""`ShardedTrainer`: `gluon.Trainer` for a replicated trunk and a sharded head."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mpsoftmax.core.checkpoint import PathLike
from mpsoftmax.core.checks import real_number
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.parameter import ShardParameter, StatisticsParameter
from mpsoftmax.gluon.piece import Piece, squared_norm
from mpsoftmax.gluon.states import OptimizerStates
from mpsoftmax.gluon.updater import ShardUpdater


class ShardedTrainer(mx.gluon.Trainer):
    """Takes blocks, parameters or what `collect_params()` returns, alone or in a list.

    Replicated gradients are summed through the kvstore. Shards are updated where they live, and
    BatchNorm's running statistics stay each device's own.
    """

    def __init__(
        self, params: Any, optimizer: Any, optimizer_params: dict[str, Any] | None = None,
        kvstore: Any = "device", compression_params: dict[str, Any] | None = None,
        update_on_kvstore: bool | None = None,
    ) -> None:  # fmt: skip
        if update_on_kvstore:
            raise ValueError("update_on_kvstore=True cannot work: shards stay out of the kvstore")
        kind = getattr(kvstore, "type", kvstore) or ""
        if "dist" in kind or kind in ("horovod", "byteps"):
            raise ValueError(f"kvstore {kind!r} spans machines, and would leave their heads apart")
        everything = list(dict.fromkeys(_parameters(params)))
        replicated = [p for p in everything if not isinstance(p, ShardParameter)]
        sharded = [
            p for p in everything
            if isinstance(p, ShardParameter) and not isinstance(p, StatisticsParameter)
        ]  # fmt: skip
        super().__init__(
            replicated, optimizer, optimizer_params, kvstore, compression_params, False
        )
        self._shards = ShardUpdater(self._optimizer, sharded, len(replicated))
        self._stores = list(dict.fromkeys(piece.store for piece in self._shards.pieces))
        self._reduced = False

    def _check_contexts(self) -> list[Any]:
        return super()._check_contexts() or [mx.cpu()]

    def _init_params(self) -> None:
        # Entering the kvstore copies device 0's values over the others'. What has no gradient, as
        # running statistics have not, waits outside.
        waiting = [p for p in self._params_to_init if p.grad_req == "null"]
        self._params_to_init: list[Any] = [p for p in self._params_to_init if p.grad_req != "null"]
        super()._init_params()
        self._params_to_init += waiting

    def _allreduce_grads(self) -> None:
        super()._allreduce_grads()
        self._reduced = True

    def _trainable_pieces(self) -> list[Piece]:
        for store in self._stores:
            store.settle()
        return [piece for piece in self._shards.pieces if self._shards.parameters(piece)]

    def clip_grad_norm(self, max_norm: float) -> Any:
        """Scale the gradients so that their joint L2 norm is at most `max_norm`.

        Call it between `allreduce_grads` and `update`. It counts each replica and each shard once,
        before `update` divides by the batch size, and returns the norm as a (1,) NDArray.
        """
        real_number("max_norm", max_norm, 0)
        if not self._reduced:
            raise RuntimeError("call clip_grad_norm between allreduce_grads() and update()")
        pieces = self._trainable_pieces()
        replicas = [p.list_grad() for p in self._params if p.grad_req != "null"]
        squares = [squared_norm(copies[0]) for copies in replicas]
        for piece in pieces:
            squares.append(piece.squared_norm([p.role for p in self._shards.parameters(piece)]))
        norm = mx.nd.add_n(*(part.as_in_context(squares[0].context) for part in squares)).sqrt()
        factor = mx.nd.minimum(max_norm / (norm + 1e-8), 1)
        factors = {ctx: factor.as_in_context(ctx) for ctx in self._contexts}
        for gradient in (gradient for copies in replicas for gradient in copies):
            gradient *= factors[gradient.context].astype(gradient.dtype, copy=False)
        for piece in pieces:
            piece.scale_gradient(factor)
        return norm

    def _update(self, ignore_stale_grad: bool = False) -> None:
        pieces = self._trainable_pieces()
        stale = [piece for piece in pieces if piece.is_stale()]
        if stale and not ignore_stale_grad:
            raise UserWarning(
                f"the gradient of {stale[0].parameters['weight'].name} has not been updated by "
                "backward since the last step: pass ignore_stale_grad=True to skip it"
            )
        super()._update(ignore_stale_grad)
        for piece in pieces:
            if piece not in stale:
                self._shards.update(piece)
            piece.end_step()
        for store in self._stores:
            store.end_step()
        self._reduced = False

    def save_states(self, fname: PathLike) -> None:
        """Write the optimizer's state to the directory `fname`. It loads on any shard count."""
        self._states().save(fname)

    def load_states(self, fname: PathLike) -> None:
        self._states().load(fname)

    def _states(self) -> OptimizerStates:
        return OptimizerStates(self._optimizer, self._params, self._updaters, self._shards)


def _parameters(given: Any) -> Iterator[Any]:
    if isinstance(given, mx.gluon.Parameter):
        yield given
    elif isinstance(given, mx.gluon.Block):
        yield from _parameters(given.collect_params())
    elif isinstance(given, mx.gluon.ParameterDict | dict):
        yield from _parameters(list(given.values()))
    elif isinstance(given, list | tuple):
        for item in given:
            yield from _parameters(item)
    else:
        raise TypeError(f"ShardedTrainer takes blocks and parameters, not {given!r}")
