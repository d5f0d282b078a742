"""The Triton engine: a kernel for every pass between the products."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from mpsoftmax.core.budget import Layout, Lease, MemoryBudget
from mpsoftmax.core.draws import Candidates
from mpsoftmax.core.engine import BlockGradients, BlockLogits, FusedMargin
from mpsoftmax.core.options import ITEM_BYTES, Options, dtype_name
from mpsoftmax.core.partition import as_slice
from mpsoftmax.core.passes import BackwardPass, ForwardPass, Gradient, ShardBatch, Sums
from mpsoftmax.engines.blocks import Exponentials, ExtraTerms, Workspace
from mpsoftmax.engines.blockwise import BlockwiseEngine
from mpsoftmax.engines.operand_copy import OperandCopy
from mpsoftmax.engines.tensor_ops import TensorOps
from mpsoftmax.engines.triton import (
    batch_rows,
    class_rows,
    draws,
    exponentials,
    updates,
    whole_rows,
)
from mpsoftmax.engines.triton.class_rows import ClassRows, GradientTerms, Operand
from mpsoftmax.engines.triton.fused_loss import fused_loss
from mpsoftmax.engines.triton.row_sums import RowSums, reaches_few_rows
from mpsoftmax.engines.triton.scan_tiles import TILE_PADDING, Card

# For a block's exponentials, operand rows and gradient rows, and some (B, D) arrays beside them.
WORKSPACE_BYTES = 900 * 2**20
_BATCH_ARRAYS = 4
# Row strides are multiples of this, which tensor descriptors and cuBLAS's fast kernels need.
_ALIGNMENT = 16


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class TritonEngine(BlockwiseEngine):
    def __init__(self, ops: TensorOps, budget: MemoryBudget) -> None:
        super().__init__(ops, budget)
        self._device, self._card = ops.device, Card.of(ops.device)
        self.copy = OperandCopy()
        # Of an int8 operand's rows, wherever those lie.
        self._scales: Tensor | None = None

    def _on_device(self) -> AbstractContextManager[object]:
        """Triton launches on the current device, wherever the tensors are."""
        device = self._device
        elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
        return torch.cuda.device(device) if elsewhere else nullcontext()

    def _launch(self, kernel: Any, shape: tuple[int, ...], *arguments: Any) -> None:
        with self._on_device():
            whole_rows.launch(kernel, shape, *arguments)

    def matrix(self, rows: int, columns: int, dtype: str) -> Tensor:
        padded = self.ops.empty((rows, _aligned(columns)), dtype)
        return padded if padded.shape[1] == columns else padded[:, :columns]

    def block_size(self, batch: int, options: Options, dtype: str) -> int:
        item, width = ITEM_BYTES[dtype], _aligned(options.width)
        gradient_item = ITEM_BYTES[self._update_dtype(dtype)]
        room = max(WORKSPACE_BYTES - _BATCH_ARRAYS * 4 * batch * width, WORKSPACE_BYTES // 2)
        # The products read such a weight where it lies, so it needs no room for an operand.
        in_place = _has_raw_rows(options, dtype) and options.sample_rate == 1
        operand_item = 0 if in_place else item
        # Longer blocks would save a small batch little, and take more room in `predict`.
        size = room // (_aligned(max(batch, 1024)) * item + width * (operand_item + gradient_item))
        # Whole waves of tiles keep every processor busy to the end of a block.
        waves = (256 * self._card.processors, 64 * self._card.processors)
        wave = next((rows for rows in waves if rows <= size), 16)
        return max(wave, size // wave * wave)

    def prepare(self, forward: ForwardPass, embeddings: Tensor, labels: Tensor, key: Any) -> None:
        self.copy.check(forward.weight)
        super().prepare(forward, embeddings, labels, key)

    def batch(self, forward: ForwardPass, embeddings: Tensor, labels: Tensor) -> ShardBatch:
        options, empty, (count, width) = forward.options, self.ops.empty, embeddings.shape
        forward.raw_rows = _has_raw_rows(options, forward.dtype) and _weight_is_operand(forward)
        batch = ShardBatch(
            x=empty((count, width)),
            operand=self.matrix(count, width, forward.dtype),
            x_factors=empty((count,)) if options.unit_embeddings else None,
            label_rows=empty((count,), "int64"),
            owned=empty((count,)),
            target=empty((count,)),
            centers=empty((count,), "int64") if options.sub_centers > 1 else None,
            operand_scales=empty((count,)) if forward.dtype == "int8" else None,
        )
        embeddings = embeddings if embeddings.stride(1) == 1 else embeddings.contiguous()
        inputs = (embeddings, labels, forward.weight, forward.bias)
        strides = (embeddings.stride(0), labels.stride(0), batch.operand.stride(0))
        ignored = -1 if options.ignore_index is None else options.ignore_index
        classes = (forward.classes.start, len(forward.classes), ignored)
        numbers = (options.scale, *classes, options.unit_weights, options.sub_centers)
        self._launch(batch_rows.prepare, (count, width), inputs, strides, batch, *numbers)
        return batch

    def class_rows(self, forward: ForwardPass, block: range, space: Workspace) -> Tensor:
        options, (_, columns, dtype) = forward.options, _operand_layout(forward)
        if _weight_is_operand(forward) and not options.unit_weights:
            return forward.weight[as_slice(block)]
        if self.copy.is_of(forward.weight) and (copy := self._fitting_copy(forward)):
            out = copy.array[as_slice(block)]
        else:
            out = (
                self._operand(len(block), columns, dtype)
                if forward.raw_rows
                else space.get("operand", block, columns, dtype)
            )
            shape, target = (len(block), options.width), self._target(forward, out, block)
            self._launch(class_rows.operand, shape, _class_rows(forward), target, block.start)
        if dtype == "int8":
            forward.inverse_norms[block] = self._target(forward, out, block).scales
        if not forward.raw_rows:
            return out
        forward.inverse_norms[block] = out
        return forward.weight[as_slice(block)]

    def _target(self, forward: ForwardPass, out: Tensor | None, block: range) -> Operand:
        if out is None:
            return Operand()
        if out.dtype != torch.int8:
            return Operand(out, out.stride(0))
        if self._scales is None:
            self._scales = self.ops.empty((len(forward.weight) + TILE_PADDING,))
        return Operand(out, out.stride(0), self._scales[as_slice(block)])

    def _operand(self, rows: int, columns: int, dtype: str) -> Tensor:
        if columns > 1 or dtype != "float32":
            return self.matrix(rows, columns, dtype)
        return self.ops.empty((rows + TILE_PADDING, 1))[:rows]

    def logits(self, forward: ForwardPass, rows: np.ndarray | None = None) -> BlockLogits:
        forward.raw_rows = False
        return super().logits(forward, rows)

    def exponentials(
        self, forward: ForwardPass, block: range, rows: Tensor, out: Tensor, space: Workspace
    ) -> Exponentials:
        with self._on_device():
            offsets = forward.offsets(self.ops, block)
            return exponentials.exponentials(forward, block, (rows, offsets), out, self._card)

    def candidates(
        self, forward: ForwardPass, block: range, rows: Tensor, space: Workspace
    ) -> tuple[Candidates, Tensor | None]:
        with self._on_device():
            offsets = forward.offsets(self.ops, block)
            return draws.candidates(forward, block, (rows, offsets), self._card)

    def drawn_rows(
        self, forward: ForwardPass, classes: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        with self._on_device():
            return draws.drawn_rows(forward, classes, weight)

    def raise_shift(self, sums: Sums, shift: Tensor) -> None:
        old, sums.total = (sums.total, sums.weighted_rows, sums.shift), torch.empty_like(shift)
        width = 1 if sums.weighted_rows is None else sums.weighted_rows.shape[1]
        self._launch(batch_rows.raise_shift, (len(shift), width), old, shift, sums.total)

    def fused_loss(
        self, reports: Tensor, margin: FusedMargin, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        with self._on_device():
            return fused_loss(reports, margin, scale)

    def embedding_gradient(self, forward: ForwardPass, sums: Sums, slopes: Tensor) -> Tensor:
        return self._gradient_of(forward.batch, forward, sums, slopes)

    def pair_gradients(self, forward: ForwardPass, slopes: Tensor) -> Tensor:
        return self._gradient_of(forward.labelled, forward, Sums(True, False), slopes)

    def _gradient_of(
        self, batch: ShardBatch, forward: ForwardPass, sums: Sums, slopes: Tensor
    ) -> Tensor:
        options, out = forward.options, torch.empty_like(batch.x)
        row_sum = sums.rows if options.label_smoothing else None
        arrays = (forward.weight, sums.weighted_rows, row_sum, slopes, out)
        softmax = (forward.others, sums.shift)
        numbers = (slopes.stride(0), options.scale, options.unit_weights)
        self._launch(batch_rows.embedding_gradient, out.shape, batch, arrays, softmax, *numbers)
        return out

    def weighted_embeddings(
        self,
        forward: ForwardPass,
        slopes: Tensor,
        shift: Tensor | None,
        earlier: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        x = forward.batch.x
        out, earlier_shift = earlier or (self.matrix(len(x), x.shape[1], forward.dtype), None)
        arrays, strides = (x, slopes, earlier_shift, out), (slopes.stride(0), out.stride(0))
        softmax = (forward.others, shift)
        self._launch(batch_rows.weighted_embeddings, x.shape, arrays, softmax, *strides)
        return out

    def _with_terms(
        self, terms: ExtraTerms, products: BlockGradients
    ) -> Iterator[tuple[range, Gradient, GradientTerms]]:
        found = None
        for block, gradient in products:
            # After the first product is queued, since the device may be waiting for work.
            found, product = found or self._row_sums(terms), gradient.weight
            stride = 0 if product is None else product.stride(0)
            smoothing = terms.smoothing and terms.smoothing.weight
            yield block, gradient, GradientTerms(product, stride, *found[:2], smoothing)

    def _row_sums(self, terms: ExtraTerms) -> RowSums:
        with self._on_device():
            return RowSums.of(terms)

    def finish_gradient(self, terms: ExtraTerms, products: BlockGradients) -> BlockGradients:
        rows, kernel = _class_rows(_leading_pass(terms)), class_rows.finish_gradient
        for block, gradient, parts in self._with_terms(terms, products):
            self._launch(kernel, gradient.weight.shape, rows, parts, block.start, not terms.exact)
            yield block, gradient

    def _update_dtype(self, dtype: str) -> str:
        # In bfloat16 the product is rounded as autocast would round it.
        return dtype if dtype == "bfloat16" and self._device.type == "cuda" else "float32"

    def update(self, passes: Sequence[BackwardPass], weight: Any, bias: Any) -> bool:
        if bias is not None and passes[0].forward.sample is not None:
            self.copy.lease = None
            return False
        terms = ExtraTerms(self.ops, passes)
        forward = _leading_pass(terms)
        copy = self._fitting_copy(forward) or self._new_copy(forward)
        dtype = self._update_dtype(forward.dtype) if len(passes) == 1 else "float32"
        gradients = self._products(terms, None, dtype if terms.exact else None)
        # A copy that is out of date needs every row too.
        current = copy is None or (copy is self.copy.lease and self.copy.is_of(forward.weight))
        if current and not weight.moves_every_row and reaches_few_rows(terms):
            self._step_listed_rows(terms, weight, copy)
        else:
            gradients = self._step_blocks(terms, weight, copy, gradients)
        for block, gradient in gradients:
            if bias is not None:
                bias.apply(forward.bias, gradient.bias, as_slice(block))
        self.copy.lease = copy
        self.copy.mark(forward.weight)
        return True

    def _step_blocks(
        self, terms: ExtraTerms, weight: Any, copy: Lease | None, products: BlockGradients
    ) -> BlockGradients:
        forward, (kernel, step) = terms.lead, updates.kernel_for(weight)
        rows, width = _class_rows(forward), forward.options.width
        for block, gradient, parts in self._with_terms(terms, products):
            operand = self._target(forward, copy.array[as_slice(block)] if copy else None, block)
            self._launch(kernel, (len(block), width), (rows, parts, operand), step, block.start)
            yield block, gradient

    def _step_listed_rows(self, terms: ExtraTerms, weight: Any, copy: Lease | None) -> None:
        """Only the targets and the drawn classes."""
        forward, (kernel, step) = terms.lead, updates.kernel_for(weight)
        rows, parts = self._row_sums(terms).as_block(_class_rows(forward))
        operand = self._target(forward, copy.array if copy else None, range(len(forward.weight)))
        self._launch(kernel, parts.target_sums.shape, (rows, parts, operand), step, 0)

    def _may_copy(self, forward: ForwardPass) -> bool:
        needed = forward.options.unit_weights or not _weight_is_operand(forward)
        narrow = forward.dtype != "float32"
        return self.copy.allowed and needed and narrow and forward.sample is None

    def _fitting_copy(self, forward: ForwardPass) -> Lease | None:
        lease = self.copy.lease
        fits = lease is not None and lease.layout == _operand_layout(forward)
        return lease if fits and self._may_copy(forward) else None

    def _new_copy(self, forward: ForwardPass) -> Lease | None:
        """Room for the next step's operand rows, if the budget has it after the exponentials."""
        capturing = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        kept = forward.draws is not None or len(forward.kept) == len(forward.blocks)
        if capturing or not (kept and self._may_copy(forward)):
            return None
        return self.budget.lease(_operand_layout(forward), self._operand)


def _has_raw_rows(options: Options, dtype: str) -> bool:
    """Whether the options allow `ForwardPass.raw_rows`."""
    readable = options.weight_dtype == dtype != "float32" and options.width % _ALIGNMENT == 0
    one_pass = options.sub_centers == 1 and not options.label_smoothing
    return readable and options.unit_weights and one_pass


def _weight_is_operand(forward: ForwardPass) -> bool:
    """Whether the products can read a 16-bit weight where it lies."""
    weight, same_type = (
        forward.weight,
        dtype_name(forward.weight.dtype) == forward.dtype != "float32",
    )
    aligned = weight.stride() == (_aligned(weight.shape[1]), 1) and weight.storage_offset() % 8 == 0
    return same_type and aligned and forward.sample is None


def _operand_layout(forward: ForwardPass) -> Layout:
    """Of what `class_rows.operand` makes of the whole weight."""
    if forward.raw_rows:
        return len(forward.weight), 1, "float32"
    return len(forward.weight), forward.options.width, forward.dtype


def _leading_pass(terms: ExtraTerms) -> ForwardPass:
    """If only some passes have raw rows, those are computed again without."""
    if not all(forward.raw_rows for forward in terms.forwards):
        for forward in terms.forwards:
            if forward.raw_rows:
                forward.raw_rows, forward.kept = False, {}
    return terms.lead


def _class_rows(forward: ForwardPass) -> ClassRows:
    forms = map(tl.constexpr, (forward.options.unit_weights, forward.raw_rows))
    if forward.sample is None:
        return ClassRows(forward.weight, None, None, *forms)
    return ClassRows(forward.weight, forward.sample.rows, forward.sample.in_use, *forms)
