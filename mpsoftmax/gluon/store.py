"""All of a head's shards, and the way from autograd's backward pass to their gradients."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mpsoftmax.core.arguments import ASSIGNABLE
from mpsoftmax.core.exchange import Exchange, LocalExchange
from mpsoftmax.core.matrix import SamplingState
from mpsoftmax.core.ops import Array
from mpsoftmax.core.options import Options, dtype_name
from mpsoftmax.core.partition import as_slice, consecutive, shard_ranges, split_evenly
from mpsoftmax.core.shard import Shard, interleave
from mpsoftmax.core.team import raise_on_all_ranks
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.cuda_holder import CudaHolder
from mpsoftmax.gluon.engine_choice import choose_engine
from mpsoftmax.gluon.holder import ShardHolder
from mpsoftmax.gluon.inputs import contexts_of
from mpsoftmax.gluon.nonfinite import StepMonitor
from mpsoftmax.gluon.processes import HostExchange, Processes
from mpsoftmax.gluon.recording import RecordedCall, Recorder

# MXNet's wheels index with an int32, and their GPU kernels count up to 2^24 past an array's end.
ARRAY_LIMIT = 2**31 - 2**24


def fits_one_array(shape: tuple[int, ...]) -> bool:
    return math.prod(shape) < ARRAY_LIMIT


def _holder_type(engine: str) -> type[ShardHolder]:
    if engine != "triton":
        return CudaHolder if engine == "cuda" else ShardHolder
    from mpsoftmax.gluon.triton_holder import TritonHolder

    return TritonHolder


class ShardStore:
    """Gluon tells no one when a backward pass ends, so readers call `collect_passes`."""

    def __init__(
        self, options: Options, contexts: Sequence[mx.Context], prefix: str, processes: Processes
    ) -> None:
        self.options, self.contexts, self.processes = options, contexts, processes
        self.engine = raise_on_all_ranks(processes, lambda: choose_engine(options, contexts))
        # Whether the user has chosen the contexts.
        self.placed = True
        # A trainer that skips non-finite steps sets this.
        self.monitor: StepMonitor | None = None
        # For each context, whether any call under `record` has given it rows since the last step.
        self._had_rows: dict[mx.Context, bool] = {}
        self._sampling = None if options.seed is None else SamplingState(options.seed)
        self.recorder = Recorder(processes)
        # A device whose classes would pass the limit holds several shards.
        rows = (ARRAY_LIMIT - 1) // math.prod(options.class_shape)
        numbers = consecutive(processes.allgather(len(contexts)))
        layout = [
            (number, classes)
            for number, shard in enumerate(shard_ranges(options.num_classes, numbers[-1].stop))
            for classes in split_evenly(shard, -(-len(shard) // rows))
        ]
        mine = dict(zip(numbers[processes.rank], contexts, strict=True))
        self.holders = raise_on_all_ranks(
            processes, lambda: self._make_holders(layout, mine, prefix)
        )
        self._local_exchange = LocalExchange([holder.shard.ops for holder in self.holders])

    def _make_holders(
        self, everyone: list[tuple[int, range]], contexts: dict[int, mx.Context], prefix: str
    ) -> list[ShardHolder]:
        """`everyone` has all processes' shards by device number; `contexts`, this one's devices."""
        kind, digits = _holder_type(self.engine), len(str(len(everyone) - 1))
        mine = [(place, *holder) for place, holder in enumerate(everyone) if holder[0] in contexts]
        devices = [kind.device_for(number, contexts[number]) for _, number, _ in mine]
        pools = [kind.memory_pool(device, self.options) for device in devices]
        sharers, holders = Counter(pools), []
        for (place, number, classes), device, pool in zip(mine, devices, pools, strict=True):
            make = partial(kind.make_shard, device, classes, self.options, 1 / sharers[pool])
            name = f"{prefix}shard{place:0{digits}}"
            holders.append(kind(name, contexts[number], make, self.options))
        return holders

    def assign(self, options: Options) -> None:
        """Sampling decides whether the gradient is stored, so that changes only between steps."""
        if (options.sample_rate < 1) != (self.options.sample_rate < 1):
            self.collect_passes()
            if any(holder.has_gradient() for holder in self.holders):
                raise ValueError(
                    f"sample_rate cannot go from {self.options.sample_rate} to "
                    f"{options.sample_rate} while a gradient waits: assign it after the step"
                )
            for holder in self.holders:
                holder.set_sampling(options.sample_rate < 1)
        self.options = options

    def check_placement(self, ctx: Any) -> None:
        """`ctx` is where Gluon is about to put the model."""
        if not self.placed and ctx is not None and contexts_of(ctx) != list(self.contexts):
            raise ValueError(
                f"the head was made without ctx, so its classes are on {self.contexts[0]} and "
                f"cannot follow the model to {ctx}: pass ctx={ctx} to ShardedSoftmaxHead"
            )

    def sampling(self) -> SamplingState:
        if self._sampling is None:
            seed = int(mx.nd.random.randint(0, 2**31 - 1).asscalar())
            self._sampling = SamplingState(self.processes.named("initialize").allgather(seed)[0])
        return self._sampling

    def shards(self) -> list[Shard]:
        return [holder.bound_shard() for holder in self.holders]

    def exchange(self, sizes: Sequence[int], team: Processes) -> Exchange:
        """For a batch of which the processes hold these numbers of rows."""
        if team.size == 1:
            return self._local_exchange
        return HostExchange(team, self._local_exchange, sizes, self._from_host)

    def whole_batch(
        self, classes: np.ndarray, parts: Sequence[Any], team: Processes
    ) -> tuple[np.ndarray, Exchange]:
        """All processes' labels or tokens, given this one's and the arrays that held them."""
        recording = mx.autograd.is_recording()
        team.require_same({
            "autograd.is_recording()": recording,
            "autograd.is_training()": mx.autograd.is_training(),
            "the head's grad_req": recording and self.grad_req(),
            "the number of labels a row": math.prod(classes.shape[1:]),
            **{name: getattr(self.options, name) for name in ASSIGNABLE},
        })  # fmt: skip
        for part, ctx in zip(parts if recording else (), self.contexts):
            self._had_rows[ctx] = self._had_rows.get(ctx) or part.size > 0
        everyone = team.allgather(classes)
        return np.concatenate(everyone), self.exchange([len(part) for part in everyone], team)

    def idle(self) -> list[mx.Context]:
        return [ctx for ctx, had_rows in self._had_rows.items() if not had_rows]

    def _from_host(self, host: np.ndarray) -> Array:
        return self.to_engine([mx.nd.array(host, mx.cpu(), host.dtype)], host.shape[1:])

    def to_engine(self, parts: Sequence[Any], row_shape: tuple[int, ...]) -> Array:
        """The devices' rows as one array on the first shard's device; without any, a zero row."""
        return self.holders[0].join(parts or [mx.nd.zeros((1, *row_shape), self.contexts[0])])

    def from_engine(self, array: Array) -> Any:
        """As an NDArray on the first context."""
        if self.holders[0].holds_ndarrays:
            return array
        return self.scatter(array, [(len(array), self.contexts[0])])[0]

    def scatter(self, array: Array, parts: Sequence[tuple[int, mx.Context]]) -> list[Any]:
        """The reverse of `to_engine`, for parts of these sizes and contexts."""
        dtype = dtype_name(array.dtype)
        outputs = [mx.nd.empty((size, *array.shape[1:]), ctx, dtype) for size, ctx in parts]
        self.write((array, outputs))
        return outputs

    def write(self, *results: tuple[Array, Sequence[Any]]) -> None:
        """Overwrite each list of NDArrays with consecutive rows of the engine's array."""
        self.holders[0].write([
            (array[as_slice(rows)], out)
            for array, outputs in results
            for rows, out in zip(consecutive(map(len, outputs)), outputs, strict=True)
        ])  # fmt: skip

    def grad_req(self) -> str:
        asked = {p.grad_req for holder in self.holders for p in holder.trainable()}
        if len(asked) > 1:
            raise ValueError("the head's parameters cannot mix grad_req='write' and 'add'")
        return asked.pop() if asked else "null"

    def begin_call(self) -> None:
        """Finish with the calls whose backward pass has run, so that their memory is free."""
        self.collect_passes()
        self.recorder.drop_reached()
        for holder in self.holders:
            holder.begin_call()

    def collect_passes(self, *, discard: bool = False, for_step: bool = False) -> None:
        """Hand the backward passes that have run since the last time to the shards.

        Only `for_step` may a shard put off storing their gradient.
        """
        self._collect(discard)
        if not (discard or for_step):
            with mx.autograd.pause():
                interleave(holder.store_deferred() for holder in self.holders)

    def before_use(self, holder: ShardHolder) -> None:
        """The user may be about to change the weights that a waiting gradient is made from."""
        if self.processes.size == 1:
            self.collect_passes()
        elif forwards := self.recorder.uncollected(self.holders.index(holder)):
            # One process alone may look at its weights, and must not wait for the others.
            holder.copy_weights_for(forwards)
        holder.before_write()

    def _collect(self, discard: bool) -> None:
        if not (counted := self.recorder.collect()):
            return
        add = counted[0].place is None
        with mx.autograd.pause():
            if not discard:
                self._deliver(counted, add)
            for call in counted if add or discard else ():
                for upstream in call.upstreams:
                    upstream[:] = 0

    def _deliver(self, counted: list[RecordedCall], add: bool) -> None:
        parts = [self.recorder.upstreams(call, alone=len(counted) == 1) for call in counted]
        joined = (self.to_engine(p, call.row_shape) for call, p in zip(counted, parts))
        upstreams = [c.exchange.share(u.reshape((len(u), -1))) for c, u in zip(counted, joined)]
        loops = []
        for number, holder in enumerate(self.holders):
            passes = zip(counted, upstreams, strict=True)
            if holder.trainable():
                loops.append(
                    holder.receive([r.make_pass(number, u[number]) for r, u in passes], add)
                )
        interleave(loops)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the head has no trainer."""
        return vars(self) | {"_had_rows": {}, "monitor": None}

    def end_step(self) -> None:
        """The weights have changed, so no recorded call can give a gradient any more."""
        self.recorder.drop_all()
        self._had_rows = {}
