"""All of a head's pieces, and the way from autograd's backward pass to their gradients."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mpsoftmax.core.accumulation import Pass
from mpsoftmax.core.exchange import LocalExchange
from mpsoftmax.core.matrix import SamplingState
from mpsoftmax.core.ops import Array
from mpsoftmax.core.options import Options
from mpsoftmax.core.partition import as_slice, consecutive, shard_ranges, split_evenly
from mpsoftmax.core.shard import Shard, in_turn
from mpsoftmax.gluon import parameter
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.ndarray_ops import NDArrayOps
from mpsoftmax.gluon.piece import Piece


@dataclass
class _Recorded:
    """A call under `autograd.record`. Each probe's gradient is its rows' upstream factor."""

    # Makes a piece's pass from its number and the whole batch's upstream factors.
    make_pass: Callable[[int, Array], Pass]
    probes: list[Any]
    add: bool
    reached: bool = False


class ShardStore:
    """Gluon tells no one when a backward pass ends, so whatever needs a gradient calls `settle`."""

    def __init__(self, options: Options, contexts: Sequence[mx.Context], prefix: str) -> None:
        self.options, self.contexts = options, contexts
        self._sampling = None if options.seed is None else SamplingState(options.seed)
        self._recorded: list[_Recorded] = []
        rows = (parameter.ARRAY_LIMIT - 1) // options.width
        layout = [
            (number, classes)
            for number, shard in enumerate(shard_ranges(options.num_classes, len(contexts)))
            for classes in split_evenly(shard, -(-len(shard) // rows))
        ]
        self.pieces = self._make_pieces(layout, prefix)
        self.exchange = LocalExchange([piece.shard.ops for piece in self.pieces])

    def _make_pieces(self, layout: list[tuple[int, range]], prefix: str) -> list[Piece]:
        options, triton = self.options, self.options.engine == "triton"
        devices: list[Any]
        if triton:
            from mpsoftmax.gluon.triton_piece import TritonPiece, engine_device

            devices = [engine_device(number) for number, _ in layout]
        else:
            devices = [self.contexts[number] for number, _ in layout]
        pools = devices
        if options.memory_budget is None and not triton:
            # CPU contexts share the host's free memory.
            pools = [ctx if ctx.device_type == "gpu" else None for ctx in devices]
        sharers, digits = Counter(pools), len(str(len(layout) - 1))
        pieces: list[Piece] = []
        for (number, classes), device, pool in zip(layout, devices, pools, strict=True):
            name, ctx = f"{prefix}shard{len(pieces):0{digits}}", self.contexts[number]
            share = 1 / sharers[pool]
            if triton:
                pieces.append(TritonPiece(self, ctx, name, device, classes, options, share))
            else:
                pieces.append(
                    Piece(self, ctx, Shard(NDArrayOps(ctx), classes, options, share), name)
                )
        return pieces

    def sampling(self) -> SamplingState:
        if self._sampling is None:
            self._sampling = SamplingState(int(mx.nd.random.randint(0, 2**31 - 1).asscalar()))
        return self._sampling

    def shards(self) -> list[Shard]:
        return [piece.bound_shard() for piece in self.pieces]

    def to_engine(self, parts: Sequence[Any]) -> Array:
        """The devices' rows as one array, on the first shard's device."""
        whole = mx.nd.concat(*(part.as_in_context(self.contexts[0]) for part in parts), dim=0)
        if self.options.engine != "triton":
            return whole
        from mpsoftmax.gluon.triton_piece import to_engine

        return to_engine(whole, self.pieces[0].shard.device)  # type: ignore[attr-defined]

    def scatter(self, array: Array, parts: Sequence[tuple[int, mx.Context]]) -> list[Any]:
        """The reverse of `to_engine`, for parts of these sizes and contexts."""
        slices = [array[as_slice(rows)] for rows in consecutive(size for size, _ in parts)]
        pairs = zip(slices, (ctx for _, ctx in parts), strict=True)
        if self.options.engine != "triton":
            return [rows.as_in_context(ctx) for rows, ctx in pairs]
        from mpsoftmax.gluon.triton_piece import from_engine

        return [from_engine(rows, ctx) for rows, ctx in pairs]

    def grad_req(self) -> str:
        asked = {p.grad_req for piece in self.pieces for p in piece.trainable()}
        if len(asked) > 1:
            raise ValueError("the head's parameters cannot mix grad_req='write' and 'add'")
        return asked.pop() if asked else "null"

    def begin_call(self) -> None:
        """Finish with the calls whose backward pass has run, so that their memory is free."""
        self.settle()
        self._recorded = [recorded for recorded in self._recorded if not recorded.reached]
        for piece in self.pieces:
            piece.begin_call()

    def record(self, outputs: list[Any], make_pass: Callable[[int, Array], Pass]) -> list[Any]:
        """A probe for each output: a zero leaf that the caller adds to it."""
        probes = [mx.nd.zeros(output.shape, output.context) for output in outputs]
        for probe in probes:
            probe.attach_grad(self.grad_req())
        self._recorded.append(_Recorded(make_pass, probes, self.grad_req() == "add"))
        return probes

    def settle(self, *, discard: bool = False) -> None:
        """Hand the backward passes that have run since the last time to the pieces."""
        fresh = [r for r in self._recorded if any(probe._fresh_grad for probe in r.probes)]
        if not fresh:
            return
        add = fresh[0].add
        for recorded in fresh:
            recorded.reached = True
            for probe in recorded.probes:
                probe._fresh_grad = False
        # With "write", the probes hold the whole gradient; with "add", what is new.
        counted = fresh if add else [recorded for recorded in self._recorded if recorded.reached]
        with mx.autograd.pause():
            if not discard:
                self._deliver(counted, add)
            if add or discard:
                for probe in (probe for recorded in counted for probe in recorded.probes):
                    probe.grad[:] = 0

    def _deliver(self, counted: list[_Recorded], add: bool) -> None:
        upstreams = [
            self.exchange.share(self.to_engine([probe.grad for probe in recorded.probes]))
            for recorded in counted
        ]
        walks = []
        for number, piece in enumerate(self.pieces):
            passes = zip(counted, upstreams, strict=True)
            if piece.trainable():
                walks.append(
                    piece.receive([r.make_pass(number, u[number]) for r, u in passes], add)
                )
        in_turn(walks)

    def end_step(self) -> None:
        """The weights have changed, so no recorded call can give a gradient any more."""
        self._recorded = []
