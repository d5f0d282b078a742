"""A shard on a CPU context, where MXNet pools no memory."""

from __future__ import annotations

import weakref

from mpsoftmax.core.call import Call, Exponentials
from mpsoftmax.core.ops import Array
from mpsoftmax.core.shard import Shard


class HostShard(Shard):
    """Keeps a call's exponentials where a finished call kept its own, since new pages are slow."""

    _unused: dict[range, Exponentials] | None = None

    def room_to_keep(self, call: Call, block: range) -> Array:
        if block == call.blocks[0]:
            weakref.finalize(call, setattr, self, "_unused", call.kept)
        earlier = self._unused.pop(block, None) if self._unused else None
        if earlier is not None and earlier.values.shape[1] == call.x.shape[0]:
            return earlier.values
        # After a change of size the rest will not fit either, and would exceed the budget.
        self._unused = None
        return super().room_to_keep(call, block)
