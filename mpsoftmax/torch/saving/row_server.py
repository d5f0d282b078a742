"""Lets one rank fetch the others' rows while their main threads do something else, or have ended.

All ranks run one program, so they make the same writes in the same order. Each counts its own, and
rows are handed over only if both counts agree, before the transfer and after it.
"""

from __future__ import annotations

import itertools
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpsoftmax.core.partition import as_slice, shard_ranges
from mpsoftmax.torch import compat
from mpsoftmax.torch.distributed.collectives import Ranks
from mpsoftmax.torch.distributed.hosts import Hosts
from mpsoftmax.torch.step.graphs import capturing

_BLOCK_BYTES = 2**24
# How long counts must stand still before rows are read, if the rank may be in the middle of a
# write. On a GPU it is also the time that a write gets to finish, if nothing shows that it has.
SETTLING_SECONDS = {"cpu": 1.0, "gpu": 2.0}
_LINGERING_SECONDS = 2.0
_tags = itertools.count(1)
_REFUSALS = {
    1: "its rows are of another moment: it has made other writes to the head than this rank",
    2: "it has no such head or optimizer: every rank must make it, and keep it until the save",
}

# The head's name, its optimizer's or None, the parameter's place, and the key in that one's state.
Key = tuple[int, int | None, int, str | None]


class Moment(NamedTuple):
    syncs: int  # points that no rank gets through until all have reached them
    steps: int  # since then: optimizer steps, loads and the like, which end in `Ledger.note_step`
    writes: int  # since then, by the parameters' versions


class Request(NamedTuple):
    rank: int
    tag: int
    key: Key
    moment: Moment
    size: int  # of a row, in bytes
    collectives: dict[str, int]


class Ledger:
    """Counts the writes to one head, and holds its arrays for as long as any rank may ask."""

    def __init__(self, server: RowServer, name: int) -> None:
        self.server, self.name, self.runs_ahead = server, name, False
        self.parameters: list[Tensor] = []
        self.optimizers: dict[int, Any] = {}  # their states
        # The moment of the last step or sync, and the parameters' version then.
        self._start, self._total_steps = (Moment(server.hosts.syncs, 0, 0), 0), 0
        # The last step's event on a GPU, with the version that it covers, and its stream.
        self._event: tuple[Any, int] = (None, 0)
        self.stream: Any = None
        # What it was at each recent sync. With `fixed_batch`, a host can be far ahead of its GPU.
        self._past: deque[tuple[Moment, Any]] = deque(maxlen=1024)
        # This rank's rows, as it has fetched them itself. Slower ranks may want the same moment.
        self.copies: dict[tuple[Key, Moment], Tensor] = {}
        self._children: list[tuple[int, ...]] = []

    @property
    def version(self) -> int:
        return sum(map(compat.version, self.parameters))

    @property
    def stamp(self) -> tuple[int, int]:
        """It changes with every write, and with nothing else."""
        return self._total_steps, self.version

    def now(self) -> tuple[Moment, Any]:
        """With a GPU's event that follows all writes, if there is one."""
        (moment, then), version, (event, covered) = self._start, self.version, self._event
        if version != then:
            moment = moment._replace(writes=version - then)
        return moment, event if version == covered else None

    def as_of(self, syncs: int) -> tuple[Moment, Any]:
        """The rows stay so until this rank has got through the next sync."""
        now = self.now()
        return next((past for past in list(self._past) if past[0].syncs == syncs), now)

    def note_step(self) -> None:
        """Every rank passes here, after writes that each may have made in its own way."""
        (syncs, steps, _), version, device = self._start[0], self.version, self.parameters[0].device
        if device.type == "cuda" and not capturing(device):
            stream, event = torch.accelerator.current_stream(device.index), self._event[0]
            if self.stream is None or stream != self.stream:
                self.server.prepare(device)
                self.stream, event = stream, None
            # Unless the host can run ahead, no rank will ask for an earlier step.
            event = torch.Event(device) if event is None or self.runs_ahead else event
            event.record(stream)
            self._event = (event, version)
        self._start, self._total_steps = (
            (Moment(syncs, steps + 1, 0), version),
            self._total_steps + 1,
        )

    def note_sync(self, syncs: int) -> None:
        self._past.append(past := self.now())
        self._start = (Moment(syncs, 0, 0), self._start[1] + past[0].writes)
        if self.copies:
            self.copies = {k: rows for k, rows in self.copies.items() if k[1].syncs >= syncs - 1}

    def child_name(self, is_copy: bool) -> int:
        """For a copy of the head or for an optimizer. Ranks agree on it without talking."""
        start = tuple(self.now()[0][: 3 if is_copy else 1])
        self._children = [other for other in self._children if other[0] == start[0]] + [start]
        return hash((self.name, *start, self._children.count(start)))

    def find(self, key: Key) -> Tensor | None:
        """None if the optimizer has no such state yet. An unknown optimizer raises KeyError."""
        _, optimizer, place, name = key
        parameter = self.parameters[place]
        found = (
            parameter
            if optimizer is None
            else self.optimizers[optimizer].get(parameter, {}).get(name)
        )
        return None if found is None else found.detach()


# A server stays here while any rank has one of its heads, even if this rank has none.
_servers: dict[Hosts, RowServer] = {}
_changing = threading.RLock()


def ledger_for(ranks: Ranks, module: torch.nn.Module, name: int) -> Ledger:
    with _changing:
        server = _servers[ranks.hosts] = _servers.get(ranks.hosts) or RowServer(ranks)
        ledger = server.ledgers[name] = Ledger(server, name)
        server.release_after(module, server.ledgers, name)
        server.release()
    return ledger


class RowServer:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.hosts, self._listener = ranks, ranks.hosts, ranks.hosts.listener
        self.ledgers: dict[int, Ledger] = {}
        # What this rank no longer uses, and the number of syncs when it said so.
        self._dropped: dict[int, tuple[dict[int, Any], int | None]] = {}
        self._copying, self._used = threading.Lock(), time.monotonic()
        self._for_gpus: dict[torch.device, tuple[torch.cuda.Stream, Tensor]] = {}
        self._listener.server = self

    def note_sync(self, syncs: int) -> None:
        for ledger in list(self.ledgers.values()):
            ledger.note_sync(syncs)

    def prepare(self, device: torch.device) -> None:
        """What serving needs must exist before any collective blocks the GPU."""
        if device not in self._for_gpus:
            with torch.inference_mode(False):
                buffer = torch.empty(_BLOCK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            self._for_gpus[device] = (torch.cuda.Stream(device), buffer)

    def release_after(self, owner: object, holder: dict[int, Any], name: int) -> None:
        """Remove `holder[name]` once `owner` has gone on every rank, or all have gone on."""
        weakref.finalize(owner, self._dropped.__setitem__, name, (holder, None)).atexit = False

    def release(self) -> None:
        with _changing, suppress(RuntimeError):  # The store ends with the job.
            for name, (holder, said) in list(self._dropped.items()):
                everyone = self._listener.store.add(f"dropped {name}", int(said is None))
                self._dropped[name] = (holder, said := self.hosts.syncs if said is None else said)
                if everyone >= self.ranks.size or self.hosts.syncs > said + 1:
                    del self._dropped[name]
                    if isinstance(ledger := holder.pop(name, None), Ledger):
                        ledger.parameters, ledger.optimizers, ledger.copies = [], {}, {}
            if self.ledgers:
                self._used = time.monotonic()
            # Rank 0's store may go with this server, so the others must have seen the last drop.
            elif time.monotonic() - self._used > _LINGERING_SECONDS:
                del _servers[self.hosts]
                self._listener.server = None

    def fetch(self, key: Key, mine: Tensor, total: int) -> Tensor:
        """All `total` rows on the host, as of this rank's present moment."""
        ledger, parts = self.ledgers[key[0]], shard_ranges(total, self.ranks.size)
        whole = torch.empty((total, *mine.shape[1:]), dtype=mine.dtype, device="cpu")
        moment, own = ledger.now()[0], whole[as_slice(parts[self.ranks.rank])]
        ledger.copies[key, moment] = own.copy_(mine).clone()
        # A rank that fetches too may write while it sends. By then it has its copy.
        for _ in range(2):
            self._listener.raise_if_any()
            tag, collectives = next(_tags), self._listener.collectives()
            self._listener.post(
                Request(self.ranks.rank, tag, key, moment, own[0].nbytes, collectives)
            )
            refusals = {
                rank: refusal
                for rank, rows in enumerate(parts)
                if rank != self.ranks.rank
                and (refusal := self._receive(rank, tag, whole[as_slice(rows)]))
            }
            if not refusals and ledger.now()[0] == moment:
                return whole
        rank, refusal = next(iter(refusals.items()), (self.ranks.rank, 1))
        raise RuntimeError(
            f"the whole head cannot be put together, since rank {rank} says that "
            f"{_REFUSALS[refusal]}. Save after the step, with a barrier before any further write, "
            "or call head.save on every rank"
        )

    def _receive(self, rank: int, tag: int, out: Tensor) -> int:
        """0, or a key of `_REFUSALS`. That comes both before the rows and after them."""
        refusal = torch.zeros(1, dtype=torch.int64, device="cpu")
        self.hosts.gloo.recv([refusal], rank, tag).wait()
        if not refusal:
            for block in (*out.view(-1).view(torch.uint8).split(_BLOCK_BYTES), refusal):
                self.hosts.gloo.recv([block], rank, tag).wait()
        return int(refusal)

    def start_serving(self, request: Request) -> None:
        if request.rank != self.ranks.rank:
            self.hosts.start_sender(lambda: self._serve(request))

    def _serve(self, request: Request) -> None:
        def send(tensor: Tensor) -> None:
            self.hosts.gloo.send([tensor], request.rank, request.tag).wait()

        with suppress(RuntimeError):  # The other rank has gone.
            rows = self._await_rows(request)
            send(torch.tensor([rows if isinstance(rows, int) else 0], device="cpu"))
            if isinstance(rows, Tensor):
                ledger, moment = self.ledgers[request.key[0]], request.moment
                copied = rows is ledger.copies.get((request.key, moment))
                for block in self._host_blocks(rows):
                    send(block)
                same = copied or ledger.as_of(moment.syncs)[0] == moment
                send(torch.tensor([int(not same)], device="cpu"))

    def _await_rows(self, request: Request) -> Tensor | int:
        """This rank may be behind the one that asks. If it never gets there, a refusal."""
        wanted, since = request.moment, time.monotonic()
        while True:
            # A rank that waits for the other is in the middle of no write, and will make no more.
            waits = self.hosts.syncs > wanted.syncs or self._listener.is_past(request.collectives)
            try:
                ledger = self.ledgers[request.key[0]]
                if (copy := ledger.copies.get((request.key, wanted))) is not None:
                    return copy
                (moment, event), rows = ledger.as_of(wanted.syncs), ledger.find(request.key)
            except (KeyError, IndexError):
                moment = None
            if moment == wanted:
                if rows is None:
                    rows = torch.zeros_like(ledger.parameters[request.key[2]], device="cpu")
                if rows[0].nbytes != request.size:
                    return 2
                if _has_settled(rows, event or ledger.stream, waits, time.monotonic() - since):
                    return rows
            elif waits or (moment is not None and moment > wanted):
                return 2 if moment is None else 1
            else:
                since = time.monotonic()
            self._listener.raise_if_any()
            time.sleep(0.01)

    def _host_blocks(self, rows: Tensor) -> Iterator[Tensor]:
        """From a GPU they come on a stream of their own, since the head's may be blocked."""
        for block in rows.reshape(-1).view(torch.uint8).split(_BLOCK_BYTES):
            if block.is_cuda:
                self.prepare(block.device)
                stream, buffer = self._for_gpus[block.device]
                with self._copying, torch.cuda.stream(stream):
                    block = buffer[: len(block)].copy_(block).clone()
            yield block


def _has_settled(rows: Tensor, progress: Any, waits: bool, seconds: float) -> bool:
    """`progress` is a GPU's event after the last write, or else its stream.

    A stream never drains while a collective on it waits for the rank that asks.
    """
    if not waits and seconds < SETTLING_SECONDS["cpu"]:
        return False
    if not rows.is_cuda or (progress or torch.cuda.default_stream(rows.device)).query():
        return True
    return not isinstance(progress, torch.Event) and seconds >= SETTLING_SECONDS["gpu"]
