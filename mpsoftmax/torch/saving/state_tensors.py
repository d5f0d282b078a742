"""Tensors of a state dict that tell `torch.distributed.checkpoint` what they are a part of.

To all other code they are ordinary tensors, and they are pickled as such.
"""

from __future__ import annotations

import copy
import warnings
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from mpsoftmax.core.partition import as_slice
from mpsoftmax.torch import compat

T = TypeVar("T", bound="_StateTensor")
# Their results hold the same rows, and so are the same part.
_COPYING = {"clone", "detach", "contiguous", "to", "cpu", "cuda", "float", "half", "bfloat16"}


@dataclass
class Rows:
    """A rank's classes, out of all the head's."""

    classes: range
    num_classes: int
    warned: bool = False

    @property
    def are_all(self) -> bool:
        return len(self.classes) == self.num_classes

    def take(self, value: Any) -> Any:
        """This rank's rows of an array that has every class. Other values pass, as plain ones."""
        if not isinstance(value, Tensor):
            return value
        if isinstance(value, _StateTensor):
            value = value.plain()
        if self.are_all or value.shape[:1] != (self.num_classes,):
            return value
        # A view would keep the whole array alive.
        return value[as_slice(self.classes)].clone()

    def warn_of_saving(self) -> None:
        # No rank can tell whether the others save too, so the first speaks for all.
        if self.classes.start == 0 and not self.warned:
            self.warned = True
            warnings.warn(
                f"this state dict holds only part of the head: rank 0's {len(self.classes)} of "
                f"{self.num_classes} classes. Unless every rank saves a file of its own, use "
                "head.save and save_optimizer, or torch.distributed.checkpoint",
                stacklevel=3,
            )


class _StateTensor(Tensor):
    rows: Rows

    @classmethod
    def of(cls: type[T], tensor: Tensor, **attributes: Any) -> T:
        """It shares `tensor`'s memory."""
        marked = tensor.as_subclass(cls)
        vars(marked).update(attributes)
        return marked

    def plain(self) -> Tensor:
        return self.as_subclass(Tensor)

    def _attributes(self) -> dict[str, Any]:
        """For a copy."""
        return {"rows": self.rows}

    def _on_saving(self) -> None:
        """It is being written to a file as a plain tensor."""

    def _stored_part(self) -> tuple[Tensor, int, torch.Size]:
        """What a checkpoint gets from this rank, its first row there, and the whole's shape."""
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with compat.without_subclasses():
            result = func(*args, **(kwargs or {}))
        name, caller = getattr(func, "__name__", ""), compat.caller()
        source = next((a for a in args if isinstance(a, _StateTensor)), None)
        if source is None:
            return result
        if caller.startswith("safetensors."):
            source._on_saving()
        # `async_save` copies a state dict into new tensors, and `load` replaces meta tensors.
        staging = name in ("new_empty", "empty_like", "copy_") and caller.startswith(
            compat.CHECKPOINT_MODULES
        )
        if type(result) is Tensor and (staging or (name in _COPYING and source is args[0])):
            result.__class__ = type(source)
            vars(result).update(source._attributes())
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.of(copy.deepcopy(self.plain(), memo), **self._attributes())

    def __reduce_ex__(self, protocol: Any) -> Any:
        # `async_save` may hand the state dict to another process.
        if compat.caller().startswith("multiprocessing."):
            return _rebuild, (type(self), self.plain(), self._attributes())
        self._on_saving()
        return self.plain().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return repr(self.plain())

    def size(self, *dim: Any, **named: Any) -> Any:
        if compat.caller().startswith(compat.LOAD_PLANNER):
            return self._size_in_checkpoint()
        return self.plain().size(*dim, **named)

    def _size_in_checkpoint(self) -> Any:
        return self._stored_part()[2]

    # The three methods by which `torch.distributed.checkpoint` knows a sharded tensor.

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self._stored_part()[0]

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint import ChunkStorageMetadata

        part, start, _ = self._stored_part()
        return [ChunkStorageMetadata(torch.Size([start, *[0] * (part.ndim - 1)]), part.shape)]

    def __create_write_items__(self, name: str, tensor: Any) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        (part, _, shape), (chunk,) = self._stored_part(), self.__create_chunk_list__()
        data = TensorWriteData(chunk, TensorProperties.create_from_tensor(part), shape)
        return [
            WriteItem(MetadataIndex(name, chunk.offsets), WriteItemType.SHARD, tensor_data=data)
        ]


def _rebuild(kind: type[T], tensor: Tensor, attributes: dict[str, Any]) -> T:
    return kind.of(tensor, **attributes)


class ShardRows(_StateTensor):
    """A rank's rows of an array that has one for each class."""

    def _on_saving(self) -> None:
        self.rows.warn_of_saving()

    def _stored_part(self) -> tuple[Tensor, int, torch.Size]:
        shape = torch.Size([self.rows.num_classes, *self.shape[1:]])
        return self.plain(), self.rows.classes.start, shape


class ShardSummary(ShardRows):
    """An optimizer's state that sums over a shard, such as Adafactor's. No whole exists."""

    def _stored_part(self) -> tuple[Tensor, int, torch.Size]:
        raise ValueError(
            f"the optimizer keeps a {tuple(self.shape)} state for a shard of the head, which has "
            "no meaning on other ranks: torch.save its state_dict() on each rank"
        )


class ClassRange(_StateTensor):
    """`class_range`. A distributed checkpoint stores `record` in its place.

    So it holds the state of sampling, for which a state dict has no key.
    """

    # 0, the number of classes, the seed, and the number of training calls.
    record: Tensor

    def _attributes(self) -> dict[str, Any]:
        return super()._attributes() | {"record": self.record.clone()}

    def _stored_part(self) -> tuple[Tensor, int, torch.Size]:
        return self.record, 0, self.record.shape

    def _size_in_checkpoint(self) -> Any:
        return _EitherSize(self.record.shape, self.shape)


class _EitherSize:
    """Checkpoints of version 0.1.0 have only the first two numbers of the record."""

    def __init__(self, *sizes: torch.Size) -> None:
        self._sizes = sizes

    def __eq__(self, size: object) -> bool:
        return size in self._sizes
