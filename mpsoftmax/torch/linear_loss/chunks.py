"""The loop over chunks of rows.

A chunk has all classes, so its softmax is complete as soon as its exponentials are. Given the
derivative for each loss in advance, the gradients then need only the three products of a dense
layer, and the memory of one chunk.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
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
from mpsoftmax.torch.linear_loss.class_parallel import ClassGroup
from mpsoftmax.torch.linear_loss.gradients import FusedGradients, PlainGradients, local_scores
from mpsoftmax.torch.linear_loss.labels import ROW_STEP, HostLabels, counted_first, row_terms
from mpsoftmax.torch.linear_loss.operands import as_operands, without_padding
from mpsoftmax.torch.linear_loss.records import Chunk, Inputs, Results, RowOrder, RowTerms, Settings
from mpsoftmax.torch.linear_loss.smoothing import subtract_mean_capped_logit, subtract_mean_logit
from mpsoftmax.torch.step.graphs import capturing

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


def losses_and_gradients(
    inputs: Inputs, grad_output: Tensor | None, wanted: Sequence[bool], settings: Settings
) -> Results:
    """`wanted` says which gradients to compute: the input's, the weight's and the bias's.

    `grad_output` (B,) is the objective's derivative for each loss. The results are float32, except
    that the weight's gradient may be in the weight's own type.
    """
    group = None
    if settings.group_name is not None:
        group = ClassGroup(settings.group_name, settings.num_classes)
        if not capturing(inputs.x.device):
            group.check_same_batch(inputs.x, inputs.labels)
    if len(inputs.x) == 0:
        out = Results.empty(inputs, wanted, torch.float32)
        return Results._make(None if array is None else array.zero_() for array in out)
    first_class = 0 if group is None else group.first_class
    engine = engine_for(inputs.x.device, len(inputs.x))
    order = counted_first(inputs.labels, settings.ignore_index, first_class, engine)
    terms = row_terms(inputs, order.counted, grad_output, settings)
    out = _scan(inputs, order, terms, wanted, group, settings)
    if settings.label_smoothing and settings.softcap is not None:
        subtract_mean_capped_logit(inputs, terms, out, group, settings)
    if group is not None and out.x is not None:
        group.add_up(out.x)
    if settings.label_smoothing and settings.softcap is None:
        subtract_mean_logit(inputs, terms, out, group, settings)
    return out


def _scan(
    given: Inputs,
    order: RowOrder,
    terms: RowTerms,
    wanted: Sequence[bool],
    group: ClassGroup | None,
    settings: Settings,
) -> Results:
    labels, inputs = HostLabels(given.labels, settings), as_operands(given, settings)
    count, width = inputs.x.shape
    # Every rank must take the same chunks.
    classes = settings.num_classes if group is None else group.largest_shard
    name = engine_for(inputs.x.device, classes * width)
    size = rows_per_chunk(name, classes, settings.dtype)
    fused = name == "triton" and settings.dtype != torch.float16
    narrow = fused and given.weight.dtype == settings.dtype and count <= BFLOAT16_CHUNKS * size
    out = Results.empty(inputs, wanted, settings.dtype if narrow else torch.float32)
    gradients = (FusedGradients if fused else PlainGradients)(inputs, terms, settings.softcap, out)

    for rows in blocks_of(range(count), size):
        if rows.start and rows.start >= labels.rows_needed:
            break
        part = as_slice(rows)
        chunk = _exponentials(
            name, inputs, order.places[part], order.targets[part], settings.softcap
        )
        # Only now does the host wait for the labels, since the GPU has a product to work on.
        chunk = chunk.first_rows(labels.rows_needed - rows.start)
        gradients.add(chunk, None if group is None else group.merge(local_scores(chunk, inputs)))
        del chunk
    gradients.finish()
    for array in (out.losses, out.x):
        if array is not None and labels.rows_needed < count:
            array.index_fill_(0, order.places[labels.rows_needed :], 0)
    labels.mark_unchecked(out.losses)
    return out if inputs.weight.shape == given.weight.shape else without_padding(out, given)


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
