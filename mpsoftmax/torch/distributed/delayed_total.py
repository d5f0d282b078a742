"""Saves a collective in each step, by sending the embeddings' gradient in the backward pass."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mpsoftmax.torch.distributed.collectives import RankExchange


class DelayedTotal(RankExchange):
    """Leaves `total` to the backward pass, whose grad_output joins the same all-to-all."""

    def total(self, parts: Sequence[Tensor]) -> Tensor:
        """Only this rank's own part so far. What is added to it in place counts for the total."""
        (part,), largest = parts, max(self._sizes)
        # For each rank: its rows, padding, and a last row that starts with the grad_output.
        self._message = message = part.new_empty((self.processes, largest + 1, part.shape[1]))
        self._grad_outputs = message[:, largest, 0]
        if min(self._sizes) == largest:
            message[:, :largest] = part.unflatten(0, (self.processes, largest))
        else:
            for room, rows in zip(message, part.split(self._sizes), strict=True):
                room[: len(rows)] = rows
        return message[self._ranks.rank, : self._sizes[self._ranks.rank]]

    def send(self, grad_output: Tensor, out: Tensor | None = None) -> Tensor:
        """One all-to-all, with this rank's scalar grad_output. `unpack` reads the result."""
        out = torch.empty_like(self._message) if out is None else out
        self._grad_outputs.copy_(grad_output)
        self._ranks.all_to_all(out, self._message, [], [])
        return out

    def unpack(self, received: Tensor) -> tuple[Tensor, Tensor]:
        """The (b, D) total, and every rank's grad_output."""
        return received[:, : self._sizes[self._ranks.rank]].sum(0), received[:, -1, 0]
