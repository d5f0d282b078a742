"""The processes that share a model: this one alone, or those of an MPI communicator."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mpsoftmax.core.exchange import LocalExchange
from mpsoftmax.core.ops import Array
from mpsoftmax.core.partition import as_slice, consecutive
from mpsoftmax.core.team import require_same
from mpsoftmax.gluon.compat import mx


@dataclass
class Processes:
    """A `Team` whose messages say what they are for, so that mismatched calls raise, not hang."""

    comm: Any = None
    call: str = field(default="", compare=False)
    rank: int = 0
    size: int = 1

    @classmethod
    def of(cls, comm: Any) -> Processes:
        if comm is None:
            return cls()
        if not all(hasattr(comm, name) for name in ("Allreduce", "allgather", "alltoall")):
            raise TypeError(f"comm must be an mpi4py communicator or None, not {comm!r}")
        return cls() if comm.size == 1 else cls(comm, rank=comm.rank, size=comm.size)

    def named(self, call: str) -> Processes:
        """The same processes, whose errors name this call if only some of them make it."""
        return replace(self, call=call)

    def allgather(self, value: Any) -> list[Any]:
        if self.comm is None:
            return [value]
        calls, values = zip(*self.comm.allgather((self.call, value)), strict=True)
        for rank, call in enumerate(calls):
            if call != calls[0]:
                raise RuntimeError(
                    f"rank 0 is in {calls[0]} and rank {rank} in {call}: every process must "
                    "make the same calls in the same order"
                )
        return list(values)

    def require_same(self, settings: Mapping[str, Any]) -> None:
        require_same(self, settings)

    def total(self, parts: Sequence[Any]) -> Any:
        """The sum of every process's small NDArrays. One process alone does not wait for it."""
        ctx = parts[0].context
        mine = mx.nd.add_n(*(part.as_in_context(ctx) for part in parts))
        if self.comm is None:
            return mine
        return mx.nd.array(np.sum(self.allgather(mine.asnumpy()), axis=0), ctx)


class HostExchange:
    """An `Exchange` through the hosts' memory, for a batch of which each process owns `sizes`.

    MXNet cannot compute on no rows, so a process without any works on one that stays at home.
    """

    def __init__(
        self, processes: Processes, local: LocalExchange, sizes: Sequence[int],
        from_host: Callable[[np.ndarray], Array],
    ) -> None:  # fmt: skip
        self.ops, self._local, self._from_host = local.ops, local, from_host
        self._processes, self._size = processes, sizes[processes.rank]
        self._owners = [as_slice(rows) for rows in consecutive(sizes)]
        self.processes = processes.size

    def own_rows(self, whole: Array) -> Array:
        return whole[self._owners[self._processes.rank] if self._size else slice(1)]

    def gather(self, parts: Sequence[Array]) -> Array:
        """One all-gather."""
        mine = self.ops.host(self._local.collect(parts))
        return self._from_host(np.concatenate(self._processes.allgather(mine)))

    def share(self, rows: Array) -> list[Array]:
        """One all-gather."""
        everyone = self._processes.allgather(self.ops.host(rows)[: self._size])
        return self._local.share(self._from_host(np.concatenate(everyone)))

    def collect(self, parts: Sequence[Array]) -> Array:
        """One all-to-all."""
        return self._from_host(self._to_owners(self.ops.host(self._local.collect(parts))))

    def total(self, parts: Sequence[Array]) -> Array:
        """One all-to-all of each process's own sum. They are added in rank order."""
        mine = self.ops.host(self._local.total(parts))
        return self._from_host(self._to_owners(mine[None]).sum(axis=0))

    def _to_owners(self, stacked: np.ndarray) -> np.ndarray:
        received = np.concatenate(
            self._processes.comm.alltoall([stacked[:, rows] for rows in self._owners])
        )
        if self._size:
            return received
        return np.zeros((len(received), 1, *received.shape[2:]), received.dtype)
