"""The loop over chunks of rows.

A chunk has all classes, so its softmax is complete as soon as its exponentials are. Given the
derivative for each loss in advance, the gradients then need only the three products of a dense
layer, and the memory of one chunk.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache

import torch
from torch import Tensor

from mpsoftmax.core.options import Options, dtype_name
from mpsoftmax.core.partition import as_slice, blocks_of
from mpsoftmax.core.passes import ForwardPass, ShardBatch
from mpsoftmax.engines.blocks import Workspace
from mpsoftmax.engines.blockwise import BlockwiseEngine
from mpsoftmax.engines.choice import engine_name, make_engine
from mpsoftmax.engines.tensor_ops import TensorOps
from mpsoftmax.torch.linear_loss.class_parallel import ClassGroup, class_group
from mpsoftmax.torch.linear_loss.gradients import FusedGradients, PlainGradients, local_scores
from mpsoftmax.torch.linear_loss.labels import ROW_STEP, HostLabels, counted_first, row_terms
from mpsoftmax.torch.linear_loss.operands import as_operands, without_padding
from mpsoftmax.torch.linear_loss.records import Chunk, Inputs, Results, RowOrder, RowTerms, Settings
from mpsoftmax.torch.linear_loss.smoothing import subtract_mean_capped_logit, subtract_mean_logit

# For a chunk's exponentials. The native engine also holds its logits, in float32.
CHUNK_BYTES = {"triton": 2**29, "native": 2**27}
# Each chunk rounds the weight's gradient once more. With more chunks it is summed in float32.
BFLOAT16_CHUNKS = 16


def engine_for(device: torch.device, elements: int) -> str:
    """For an array of this size. The kernels' offsets have 32 bits."""
    return engine_name("auto", device) if elements < 2**31 else "native"


def rows_per_chunk(engine: str, classes: int, dtype: torch.dtype) -> int:
    rows = CHUNK_BYTES[engine] // (classes * dtype.itemsize)
    return rows // ROW_STEP * ROW_STEP or max(rows, 1)


def engine_and_rows(
    operands: Inputs, group: ClassGroup | None, settings: Settings
) -> tuple[str, int]:
    """The engine, and the rows of a chunk. Every rank must take the same chunks."""
    classes = settings.num_classes if group is None else group.largest_shard
    name = engine_for(operands.x.device, classes * operands.x.shape[1])
    return name, rows_per_chunk(name, classes, settings.dtype)


def summing_dtype(given: Inputs, engine: str, rows: int, settings: Settings) -> torch.dtype:
    """In which the weight's gradient is summed over chunks of so many rows."""
    fits = engine == "triton" and given.weight.dtype == settings.dtype == torch.bfloat16
    return torch.bfloat16 if fits and len(given.x) <= BFLOAT16_CHUNKS * rows else torch.float32


def losses_and_gradients(
    inputs: Inputs, grad_output: Tensor | None, wanted: Sequence[bool], settings: Settings
) -> Results:
    """`wanted` says which gradients to compute: the input's, the weight's and the bias's.

    `grad_output` (B,) is the objective's derivative for each loss. The results are float32, except
    that the weight's gradient may be in the weight's own type.
    """
    group = class_group(settings, inputs)
    if len(inputs.x) == 0:
        return Results.zeros(inputs, wanted)
    first_class = 0 if group is None else group.first_class
    engine = engine_for(inputs.x.device, len(inputs.x))
    order = counted_first(inputs.labels, settings.ignore_index, first_class, engine)
    terms = row_terms(inputs, order.counted, grad_output, settings)
    out = _scan(inputs, order, terms, wanted, group, settings)
    complete(inputs, terms, out, group, settings)
    return out


def complete(
    inputs: Inputs, terms: RowTerms, out: Results, group: ClassGroup | None, settings: Settings
) -> None:
    """Add label smoothing's own term, and the other ranks' parts of the input's gradient."""
    if settings.label_smoothing and settings.softcap is not None:
        subtract_mean_capped_logit(inputs, terms, out, group, settings)
    if group is not None and out.x is not None:
        group.add_up(out.x)
    if settings.label_smoothing and settings.softcap is None:
        subtract_mean_logit(inputs, terms, out, group, settings)


def _scan(
    given: Inputs,
    order: RowOrder,
    terms: RowTerms,
    wanted: Sequence[bool],
    group: ClassGroup | None,
    settings: Settings,
) -> Results:
    labels, inputs = HostLabels(given.labels, settings), as_operands(given, settings)
    count, (name, size) = len(inputs.x), engine_and_rows(inputs, group, settings)
    fused = name == "triton" and settings.dtype != torch.float16
    out = Results.empty(inputs, wanted, summing_dtype(given, name, size, settings))
    gradients = (FusedGradients if fused else PlainGradients)(inputs, terms, settings.softcap, out)

    for chunk in counted_chunks(inputs, order, labels, (name, size), settings.softcap):
        gradients.add(chunk, None if group is None else group.merge(local_scores(chunk, inputs)))
        del chunk
    gradients.finish()
    for array in (out.losses, out.x):
        if array is not None and labels.rows_needed < count:
            array.index_fill_(0, order.places[labels.rows_needed :], 0)
    labels.mark_unchecked(out.losses)
    return out if inputs.weight.shape == given.weight.shape else without_padding(out, given)


def counted_chunks(
    inputs: Inputs, order: RowOrder, labels: HostLabels, plan: tuple[str, int], cap: float | None
) -> Iterator[Chunk]:
    """`plan` is from `engine_and_rows`. The caller drops each chunk before it takes the next."""
    name, size = plan
    for rows in blocks_of(range(len(inputs.x)), size):
        if rows.start and rows.start >= labels.rows_needed:
            break
        part = as_slice(rows)
        chunk = _exponentials(name, inputs, order.places[part], order.targets[part], cap)
        # Only now does the host wait for the labels, since the GPU has a product to work on.
        yield chunk.first_rows(labels.rows_needed - rows.start)
        del chunk


_options = lru_cache(maxsize=16)(Options)


@cache
def _engine(name: str, device: torch.device) -> BlockwiseEngine:
    return make_engine(name, TensorOps(device))


def _exponentials(
    name: str, inputs: Inputs, places: Tensor, targets: Tensor, softcap: float | None
) -> Chunk:
    weight, x = inputs.weight, inputs.x.index_select(0, places)
    engine = _engine(name, x.device)
    classes, dtype = range(len(weight)), dtype_name(x.dtype)
    options = _options(len(classes), x.shape[1], softcap=softcap)
    forward = _ChunkPass(options, dtype, classes, weight, inputs.bias)
    forward.batch = ShardBatch(x, x, x_factors=None, label_rows=targets, owned=None, target=None)
    out = engine.matrix(len(classes), len(x), dtype)
    found = engine.exponentials(forward, classes, weight, out, Workspace(engine.matrix))
    shift = torch.zeros_like(found.total) if found.shift is None else found.shift
    return Chunk(places, x, targets, found.values, found.total, shift)


class _ChunkPass(ForwardPass):
    @property
    def shifted(self) -> bool:
        """Under a cap of at most 32 the exponentials stay in range, which saves finding maxima."""
        return (self.options.softcap or math.inf) > 32 or self.dtype == "float16"
