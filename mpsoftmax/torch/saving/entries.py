"""The tensors in a sharded head's state dict, and in those of its optimizers.

`WholeRows` has the whole's shape, and views this rank's rows. Elementwise arithmetic and
`torch.distributed.checkpoint` stay on this rank. Whatever else needs the elements fetches them.
"""

from __future__ import annotations

from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from mpsoftmax.core.partition import as_slice
from mpsoftmax.torch import compat

aten = torch.ops.aten


class _Chunk(Tensor):
    """The three methods by which `torch.distributed.checkpoint` knows a sharded tensor."""

    def stored_part(self) -> tuple[Tensor, int, torch.Size]:
        """What a checkpoint gets from this rank, its first row there, and the whole's shape."""
        raise NotImplementedError

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self.stored_part()[0]

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint import ChunkStorageMetadata

        part, start, _ = self.stored_part()
        return [ChunkStorageMetadata(torch.Size([start, *[0] * (part.ndim - 1)]), part.shape)]

    def __create_write_items__(self, name: str, tensor: Any) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        (part, _, shape), (chunk,) = self.stored_part(), self.__create_chunk_list__()
        data = TensorWriteData(chunk, TensorProperties.create_from_tensor(part), shape)
        return [
            WriteItem(MetadataIndex(name, chunk.offsets), WriteItemType.SHARD, tensor_data=data)
        ]


def _no_whole(local: Tensor) -> Tensor:
    raise RuntimeError(
        "this tensor was made from a sharded head's state dict, and has only this rank's rows of "
        "that moment: to keep all rows, clone the state dict's entry"
    )


class WholeRows(_Chunk):
    """`fetch(local)` gives all rows on the host. `stamp()` changes whenever they do."""

    __torch_function__ = compat.no_torch_function
    local: Tensor
    classes: range
    fetch: Callable[[Tensor], Tensor]
    stamp: Callable[[], Any]
    owners: Any  # While these live, the other ranks keep their rows.
    # Whether it is a head's or an optimizer's own memory, or else made for a checkpoint.
    live = staged = False
    _kept: tuple[Any, Any] = (None, None)

    def __new__(
        cls, local: Tensor, classes: range, total: int, fetch: Any = _no_whole, stamp: Any = None
    ) -> WholeRows:
        entry = compat.tensor_without_memory(cls, (total, *local.shape[1:]), local)
        entry.local, entry.classes, entry.fetch = local, classes, fetch
        entry.live, entry.stamp = stamp is not None, stamp or (lambda: compat.version(local))
        return entry

    def whole(self, keep: bool = False) -> Tensor:
        stamp, whole = self._kept
        if whole is None or stamp != self.stamp():
            stamp, whole = self.stamp(), self.fetch(self.local)
            self._kept = (stamp, whole) if keep else (None, None)
        elif not keep:
            return whole.clone()
        return whole

    def stored_part(self) -> tuple[Tensor, int, torch.Size]:
        return self.local, self.classes.start, self.shape

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kind, kwargs = args[0], op.overloadpacket, kwargs or {}
        targets = first if isinstance(first, list) else [first]
        if kind in (aten.detach, aten.alias):
            alias = type(first)(first.local, first.classes, len(first))
            vars(alias).update(vars(first))
            return alias
        if kind in (aten.new_empty, aten.empty_like, aten.zeros_like):
            return _new_like(op, first, args[1:], kwargs)
        if compat.writes(op) and any(
            isinstance(t, WholeRows) for t in (*targets, kwargs.get("out"))
        ):
            return _write(op, targets, args, kwargs)
        tensors = [a for a in (*args, *kwargs.values()) if isinstance(a, Tensor) and a.ndim]
        alike = all(isinstance(t, WholeRows) and _alike(t, tensors[0]) for t in tensors)
        if alike and _elementwise(op) and not compat.writes(op) and kind is not aten.clone:
            return _derived(op, tensors, args, kwargs)
        if kind is aten._to_copy:
            return op(first.whole(), **{**kwargs, "device": kwargs.get("device") or first.device})
        if op.is_view:
            whole = first.whole().to(first.device)
            return _View.of(op(whole, *args[1:], **kwargs), first, whole)
        return _on_wholes(op, args, kwargs)

    def __setitem__(self, index: Any, value: Any) -> None:
        whole = self.whole().to(self.device)
        whole[index] = value
        self.copy_(whole)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.whole().to(self.device)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"WholeRows({tuple(self.shape)}, of which {self.classes} are here: {self.local})"

    def numpy(self, **options: Any) -> Any:  # type: ignore[override]
        return self.whole().numpy(**options)

    def tolist(self) -> Any:
        return self.whole().tolist()

    def untyped_storage(self) -> Any:
        """Safetensors asks for this, and then reads the memory by its address."""
        return self.whole(keep=True).untyped_storage()

    def data_ptr(self) -> int:
        """Until then it is 0, so that `async_save` copies only this rank's rows."""
        return 0 if self._kept[1] is None else self.whole(keep=True).data_ptr()


class ShardSummary(WholeRows):
    """An optimizer's state that sums over a shard, such as Adafactor's. No whole exists."""

    def stored_part(self) -> Any:
        raise ValueError(
            f"the optimizer keeps a {tuple(self.shape)} state for a shard of the head, which has "
            "no meaning on other ranks: save mpsoftmax.torch.local_state_dict(optimizer) on each"
        )

    def whole(self, keep: bool = False) -> Tensor:
        return self.stored_part()


def _alike(a: Any, b: Any) -> bool:
    return (a.shape, a.classes) == (b.shape, b.classes)


def _elementwise(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags


def _map(function: Callable[[Any], Any], args: Any, kwargs: Any) -> tuple[list[Any], Any]:
    def each(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [each(element) for element in item]
        return function(item) if isinstance(item, WholeRows) else item

    return each(args), {name: each(item) for name, item in kwargs.items()}


def _on_wholes(op: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = _map(lambda entry: entry.whole().to(entry.device), args, kwargs)
    return op(*args, **kwargs)


def _fetch_later(op: Any, entries: list[Any], args: Any, kwargs: Any) -> Callable[[Tensor], Tensor]:
    stamps = [entry.stamp() for entry in entries]

    def fetch(local: Tensor) -> Tensor:
        unchanged = stamps == [entry.stamp() for entry in entries]
        return _on_wholes(op, args, kwargs).cpu() if unchanged else _no_whole(local)

    return fetch


def _derived(op: Any, entries: list[Any], args: Any, kwargs: Any) -> Tensor:
    """A moving average writes this back into a state dict, and never needs the other rows."""
    mine, named = _map(lambda entry: entry.local, args, kwargs)
    fetch = _fetch_later(op, entries, args, kwargs)
    return WholeRows(op(*mine, **named), entries[0].classes, len(entries[0]), fetch)


def _new_like(op: Any, entry: WholeRows, size: Any, kwargs: Any) -> Tensor:
    """A distributed checkpoint names a device, when it stages an entry or fills a meta one."""
    if kwargs.get("device") is None or (size and tuple(size[0]) != entry.shape):
        return op(entry.local.new_empty(()).expand(entry.shape), *size, **kwargs)
    local = op(entry.local, *(entry.local.shape for _ in size), **kwargs)
    staged = type(entry)(local, entry.classes, len(entry))
    staged.staged = True
    return staged


def _write(op: Any, targets: list[Any], args: Any, kwargs: Any) -> Any:
    """To this rank's rows. Every rank must do the same."""
    rowwise = op.overloadpacket in (aten.copy_, aten.zero_, aten.fill_) or "_foreach_" in op.name()
    if "out" in kwargs or not (rowwise or _elementwise(op)):
        raise ValueError(f"{op} would write to other ranks' rows of the head: use head.set_weight")

    def mine(value: Any, target: Any) -> Any:
        if isinstance(value, WholeRows):
            same = isinstance(target, WholeRows) and _alike(value, target)
            return value.local if same else mine(value.whole().to(value.device), target)
        whole = isinstance(target, WholeRows) and isinstance(value, Tensor) and value.ndim
        return value.expand(target.shape)[as_slice(target.classes)] if whole else value

    op(
        *(
            list(map(mine, a, targets)) if isinstance(a, list) else mine(a, targets[0])
            for a in args
        ),
        **kwargs,
    )
    for target in (target for target in targets if isinstance(target, WholeRows)):
        # Inside this dispatch, a write does not count by itself.
        increment_version(target.local)
        if not target.live:
            target.fetch = _no_whole
    return None if isinstance(args[0], list) else args[0]


def _send(entry: WholeRows) -> Any:
    """`async_save` may hand what it has staged to another process."""
    if entry.staged:
        return type(entry), (entry.local, entry.classes, len(entry))
    return entry.whole().__reduce_ex__(2)


ForkingPickler.register(WholeRows, _send)


class _View(Tensor):
    """A view of an entry's fetched rows. A write to it goes on to the entry."""

    entry: WholeRows
    base: Tensor

    @classmethod
    def of(cls, result: Any, entry: WholeRows, base: Tensor) -> Any:
        if type(result) in (list, tuple):
            return type(result)([cls.of(item, entry, base) for item in result])
        if type(result) is Tensor and result.untyped_storage() is base.untyped_storage():
            result.__class__ = cls
            vars(result).update(entry=entry, base=base)
        return result

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, view = getattr(func, "__name__", ""), args[0] if args else None
        with compat.without_subclasses():
            if name in ("__reduce_ex__", "__deepcopy__"):
                return func(view.as_subclass(Tensor), *args[1:])  # type: ignore[union-attr]
            result = func(*args, **(kwargs or {}))
            if not isinstance(view, cls):
                return result
            if name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__")):
                view.entry.copy_(view.base)
            return cls.of(result, view.entry, view.base)


_ASSIGNMENTS = {f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "idiv", "itruediv")}


class ClassRange(_Chunk):
    """`class_range`, which is 0 and the number of classes, negated if the head has a margin.

    It is pickled as a plain tensor. A distributed checkpoint stores `record` in its place: these
    two, the seed and the number of training calls. It has no other room for the state of sampling.
    """

    record: Tensor
    classes: range  # this rank's

    @classmethod
    def of(cls, tensor: Tensor, record: Tensor, classes: range) -> Tensor:
        tensor.__class__ = cls
        vars(tensor).update(record=record.clone(), classes=classes)
        return tensor

    def stored_part(self) -> tuple[Tensor, int, torch.Size]:
        return self.record, 0, self.record.shape

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, source = (
            getattr(func, "__name__", ""),
            next((a for a in args if isinstance(a, cls)), None),
        )
        with compat.without_subclasses():
            if name == "__reduce_ex__":
                return func(args[0].as_subclass(Tensor), *args[1:])
            result = func(*args, **(kwargs or {}))
        if name == "size" and result == (2,):
            return torch.Size([_EitherLength(2)])
        if name in _COPYING and source is not None and type(result) is Tensor:
            return cls.of(result, source.record, source.classes)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


# How users and `async_save` copy a state dict.
_COPYING = {
    "clone",
    "detach",
    "contiguous",
    "to",
    "cpu",
    "cuda",
    "new_empty",
    "empty_like",
    "copy_",
}
ForkingPickler.register(
    ClassRange, lambda r: (ClassRange.of, (r.as_subclass(Tensor), r.record, r.classes))
)


class _EitherLength(int):
    """A distributed load compares sizes. It finds the record, or from 0.1.0 its first half."""

    def __eq__(self, length: object) -> bool:
        return length in (2, 4)

    __hash__ = int.__hash__
