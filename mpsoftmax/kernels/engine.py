"""The Triton engine: the core's walk over blocks, with kernels for every pass over a block."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import torch
from torch import Tensor

from mpsoftmax.core.accumulation import Pass, split_passes
from mpsoftmax.core.call import Backward, Call, Exponentials, Sums, Workspace
from mpsoftmax.core.gradient import GradientWalk
from mpsoftmax.core.options import ITEM_BYTES, Options
from mpsoftmax.core.partition import as_slice
from mpsoftmax.kernels import batch_rows, exponentials, rows
from mpsoftmax.kernels.maths import KernelMaths
from mpsoftmax.kernels.operand_copy import OperandCopy
from mpsoftmax.kernels.rules import Update
from mpsoftmax.kernels.shard import TensorShard

# For a block's exponentials, operand rows and gradient rows, and some (B, D) arrays beside them.
WORKSPACE_BYTES = 900 * 2**20
_BATCH_ARRAYS = 4
# Row strides are multiples of this, which tensor descriptors and cuBLAS's fast kernels need.
_ALIGNMENT = 16


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class TritonShard(TensorShard):
    def __init__(
        self, device: torch.device, classes: range, options: Options, share: float = 1.0
    ) -> None:
        super().__init__(device, classes, options, share)
        self.hopper = exponentials.has_hopper_features(device)
        self.processors = 2
        if device.type == "cuda":
            self.processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._copy = OperandCopy()

    def on_device(self) -> AbstractContextManager[object]:
        """Triton launches on the current device, wherever the tensors are."""
        elsewhere = self.device.type == "cuda" and self.device.index != torch.cuda.current_device()
        return torch.cuda.device(self.device) if elsewhere else nullcontext()

    def matrix(self, rows: int, columns: int, dtype: str) -> Tensor:
        padded = self.ops.empty((rows, _aligned(columns)), dtype)
        return padded if padded.shape[1] == columns else padded[:, :columns]

    def narrow(self, a: Tensor, dtype: str) -> Tensor:
        return self.matrix(a.shape[0], a.shape[1], dtype).copy_(a)

    def block_size(self, batch: int, dtype: str) -> int:
        item, width = ITEM_BYTES[dtype], _aligned(self.options.width)
        gradient_item = 2 if self._narrow_product(dtype) else 4
        room = max(WORKSPACE_BYTES - _BATCH_ARRAYS * 4 * batch * width, WORKSPACE_BYTES // 2)
        size = room // (_aligned(batch) * item + width * (item + gradient_item))
        # Whole waves of tiles keep every processor busy to the end of a block.
        wave = next((n for n in (256 * self.processors, 64 * self.processors) if n <= size), 16)
        return max(wave, size // wave * wave)

    def _narrow_product(self, dtype: str) -> bool:
        """Whether the update reads its product in bfloat16, as autocast would round it."""
        return dtype == "bfloat16" and self.device.type == "cuda"

    def row_block(self, call: Call, block: range) -> rows.RowBlock:
        listed, live = (None, None) if call.sample is None else (call.sample.rows, call.sample.live)
        normalize = self.options.unit_weights
        return rows.RowBlock(self.weight, listed, live, block.start, len(block), normalize)

    def spare_bytes(self) -> float:
        return super().spare_bytes() - self._copy.bytes

    def maths(self) -> KernelMaths:
        return KernelMaths(self)

    def begin_call(self) -> None:
        self._copy.check(self.weight)

    def raise_shift(self, sums: Sums, shift: Tensor) -> None:
        with self.on_device():
            batch_rows.raise_shift(sums, shift, self.options.width)

    def operand_rows(self, call: Call, block: range, space: Workspace) -> Tensor:
        copy = self._copy.rows(call.dtype) if self._may_copy(call) else None
        if copy is not None:
            return copy[as_slice(block)]
        out = space.get("operand", block, self.options.width, call.dtype)
        with self.on_device():
            return rows.operand_rows(self.row_block(call, block), out)

    def exponentials(
        self, call: Call, block: range, rows: Tensor, out: Tensor, space: Workspace,
        least: Tensor | None,
    ) -> Exponentials:  # fmt: skip
        with self.on_device():
            return exponentials.exponentials(
                call.operand, rows, out, self.offsets(call, block), call.targets, block.start,
                shifted=self.options.needs_shift(call.dtype), least=least,
                tiling=exponentials.choose_tiling(call.dtype, self.hopper),
                processors=self.processors,
            )  # fmt: skip

    def walk(self, backwards: Sequence[Backward]) -> _KernelWalk:
        return _KernelWalk(self, backwards)

    def step(self, passes: Sequence[Pass], weight: Update | None, bias: Update | None) -> None:
        backwards, lookups = split_passes(passes)
        alone, unsampled = len(backwards) == 1, all(b.call.sample is None for b in backwards)
        if weight is None or lookups or not (unsampled or (alone and bias is None)):
            super().step(passes, weight, bias)
            return
        walk = self.walk(backwards)
        call = walk.lead
        copy = self._room_for_copy(call)
        dtype = call.dtype if alone and self._narrow_product(call.dtype) else "float32"
        arguments = rows.rule_arguments(weight)
        for block in walk.blocks:
            product = walk.space.get("gradient", block, self.options.width, dtype)
            bias_gradient = walk.products(block, product)
            operand = None if copy is None else copy[as_slice(block)]
            with self.on_device():
                rows.update_rows(
                    self.row_block(call, block), product, walk.terms, operand, arguments
                )
            if bias is not None:
                bias.apply(self.bias, bias_gradient, as_slice(block))
        self._copy.keep(self.weight, copy)

    def _may_copy(self, call: Call) -> bool:
        """A CUDA graph could not notice that the copy has gone stale."""
        capturing = self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        return call.sample is None and call.dtype != "float32" and not capturing

    def _room_for_copy(self, call: Call) -> Tensor | None:
        """Room for the next step's operand rows, if the budget has it after the exponentials."""
        if not self._may_copy(call):
            return None
        copy = self._copy.rows(call.dtype)
        size = len(self.classes) * self.options.width * ITEM_BYTES[call.dtype]
        if copy is None and len(call.kept) == len(call.blocks) and self.spare_bytes() >= size:
            return self.matrix(len(self.classes), self.options.width, call.dtype)
        return copy


class _KernelWalk(GradientWalk):
    shard: TritonShard

    def __init__(self, shard: TritonShard, backwards: Sequence[Backward]) -> None:
        # Each pass's folded embeddings, and the shift that they are for. Blocks mostly share it.
        self._folded: dict[int, tuple[Tensor, Tensor]] = {}
        super().__init__(shard, backwards)

    @cached_property
    def terms(self) -> rows.ExtraTerms:
        uniform = None if self.uniform is None else self.uniform.weight
        with self.shard.on_device():
            summed = batch_rows.sum_targets(
                self.x, self.target_factors, self.targets, self.blocks[-1].stop
            )
        return rows.ExtraTerms(*summed, uniform)

    def fold(self, backward: Backward, shift: Tensor, a: Tensor, gain: float = 1.0) -> Tensor:
        key = id(backward) if a is backward.call.x else None
        if key in self._folded:
            out, earlier = self._folded[key]
        else:
            out, earlier = self.shard.matrix(a.shape[0], a.shape[1], backward.call.dtype), None
        if key is not None:
            self._folded[key] = (out, shift)
        with self.shard.on_device():
            return batch_rows.fold(a, backward, shift, gain, out, earlier)

    def finish(self, block: range, out: Tensor) -> None:
        with self.shard.on_device():
            rows.finish_gradient(self.shard.row_block(self.lead, block), out, self.terms)
