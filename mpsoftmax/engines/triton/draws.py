"""Triton kernels for `gradient_samples`, which `core/draws.py` explains."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mpsoftmax.core.draws import Candidates
from mpsoftmax.core.passes import FLOOR, ForwardPass
from mpsoftmax.engines.triton import logit_functions
from mpsoftmax.engines.triton.batch_rows import class_vectors, closest_center
from mpsoftmax.engines.triton.logit_functions import apply_function
from mpsoftmax.engines.triton.scan_tiles import (
    TILE_PADDING,
    Card,
    TileWork,
    for_classes,
    other_logits,
    tile_at,
    tile_count,
)
from mpsoftmax.engines.triton.whole_rows import launch, launch_grid, row_tile

# A group gives one class, however likely its others are. So a small shard's tiles are cut finer.
_FEWEST_GROUPS = 2048
_MOST_GROUPS_IN_A_TILE = 16
_NOISE_SIZE = 1024
_FLOOR = tl.constexpr(FLOOR)
_LOG2_E = tl.constexpr(math.log2(math.e))


class _Arrays(NamedTuple):
    noise: Tensor
    log_sums: Tensor
    classes: Tensor
    maxima: Tensor | None  # (tiles, B)
    groups: tl.constexpr  # in a tile, whose classes join them in turn
    shifted: tl.constexpr


class _Function(NamedTuple):
    """What `apply_function` reads."""

    curriculum: Tensor | None
    limit: float


@triton.jit(do_not_specialize=["first_class"])
def _gumbel_noise(
    out: tl.tensor, key: tl.tensor, first_class: tl.tensor, offset: tl.tensor, SIZE: tl.constexpr
) -> None:
    """In powers of 2, where it is above -5."""
    places = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    uniform = tl.rand(tl.load(key) + first_class, places)
    tl.store(out + places, offset - tl.log2(-tl.log(uniform)))


@triton.jit(do_not_specialize=["batch", "count", "first_row"])
def _candidates(
    x: tl.tensor,
    weight: tl.tensor,
    terms: tl.tuple,
    batch: tl.tensor,
    count: tl.tensor,
    first_row: tl.tensor,
    K: tl.constexpr,
    arrays: tl.tuple,
) -> None:
    ROWS: tl.constexpr = K.tiling.rows
    CLASSES: tl.constexpr = K.tiling.classes
    GROUPS: tl.constexpr = arrays.groups
    DESCRIPTORS: tl.constexpr = K.tiling.descriptors
    tiles = tile_count(batch, count, K)
    for number in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=DESCRIPTORS):
        tile = tile_at(number, batch, count, K)
        logits, _ = other_logits((x, weight), terms, tile, first_row, K)
        rows, first = tile[0] + tl.arange(0, ROWS), tile[1]
        real = rows < batch
        if arrays.maxima is not None:
            tl.store(arrays.maxima + first // CLASSES * batch + rows, tl.max(logits, 1), real)
        logits, _ = apply_function(logits, terms, rows, real, K.function)
        logits, shift = logits.reshape(ROWS, CLASSES // GROUPS, GROUPS), 0.0
        if arrays.shifted:
            shift = tl.maximum(tl.max(logits, 1), _FLOOR)
            logits -= shift[:, None, :]
        log_sums = tl.log(tl.sum(tl.exp2(logits * _LOG2_E), 1)) + shift

        # A key that can win is positive, so its bits order it. The last of them name its class,
        # in an order that changes with the noise, so that ties favour none.
        noise = for_classes(arrays.noise, first, CLASSES).reshape(1, CLASSES // GROUPS, GROUPS)
        order = tl.load(arrays.noise + first).to(tl.int32, bitcast=True) & (CLASSES - 1)
        names = (tl.arange(0, CLASSES) ^ order).reshape(noise.shape)
        keys = (logits * _LOG2_E + noise).to(tl.int32, bitcast=True) & -CLASSES | names
        winners = tl.minimum(first + (tl.max(keys, 1) & (CLASSES - 1) ^ order), count - 1)

        places = rows[:, None] * tl.cdiv(count, CLASSES) + first // CLASSES
        places = places * GROUPS + tl.arange(0, GROUPS)[None, :]
        tl.store(arrays.log_sums + places, log_sums, real[:, None])
        tl.store(arrays.classes + places, winners + first_row // K.centers, real[:, None])


def candidates(
    forward: ForwardPass, block: range, classes: tuple[Tensor, Tensor | None], card: Card
) -> tuple[Candidates, Tensor | None]:
    """The block's groups and highest logits, given its rows and offsets."""
    x, centers = forward.batch.x, forward.options.sub_centers
    programs = triton.cdiv(len(block) // centers + TILE_PADDING, _NOISE_SIZE)
    noise = x.new_empty(programs * _NOISE_SIZE)
    # It lifts a group's largest logit above 0: shifted that is 0, and else at least -64.
    offset = 8.0 if forward.shifted else 8.0 + forward.options.scale * _LOG2_E.value
    first_class = forward.classes.start + block.start // centers
    launch_grid(_gumbel_noise, programs, noise, forward.draw_key, first_class, offset, _NOISE_SIZE)

    work = TileWork.of(forward, block, classes, card, long_finish=True)
    wanted = triton.cdiv(_FEWEST_GROUPS * work.constants.tiling.classes, len(forward.classes))
    groups = min(triton.next_power_of_2(wanted), _MOST_GROUPS_IN_A_TILE)
    log_sums = x.new_empty((len(x), work.class_tiles * groups))
    found = Candidates(log_sums, torch.empty_like(log_sums, dtype=torch.int32))
    maxima = x.new_empty((work.class_tiles, len(x))) if forward.finds_highest else None
    forms = map(tl.constexpr, (groups, forward.shifted))
    work.launch(_candidates, _Arrays(noise, *found, maxima, *forms))
    return found, None if maxima is None else maxima.amax(0)


@triton.jit(do_not_specialize=["draws", "count"])
def _sum_drawn(
    inputs: tl.tuple,
    out: tl.tuple,
    function: tl.tuple,
    draws: tl.tensor,
    NORMALIZE: tl.constexpr,
    CENTERS: tl.constexpr,
    FUNCTION: tl.constexpr,
    count: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    embeddings, weight, bias, classes, plain_weights = inputs
    drawn_rows, weights, sums = out
    rows, columns, real, inside = row_tile(count, TILING)
    x = tl.load(embeddings + rows * TILING.width + columns, inside, 0.0)
    total = tl.zeros((TILING.rows, TILING.columns), tl.float32)
    for draw in range(draws):
        place, factor = rows * draws + draw, tl.load(plain_weights + rows, real, 0.0)
        drawn = tl.load(classes + place, real, -1).to(tl.int64) * CENTERS
        if CENTERS > 1 or FUNCTION != 0:
            logit, closest = closest_center(x, weight, drawn, NORMALIZE, CENTERS, TILING)
            if bias is not None:
                logit += tl.load(bias + drawn, real, 0.0)
            flat = tl.reshape(rows, TILING.rows)
            factor *= apply_function(logit, function, flat, flat < count, FUNCTION)[1]
            drawn += closest
        total += class_vectors(weight, drawn, NORMALIZE, TILING) * factor
        tl.store(drawn_rows + place, drawn, real)
        tl.store(weights + place, factor, real)
    tl.store(sums + rows * TILING.width + columns, total, inside)


def drawn_rows(
    forward: ForwardPass, classes: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    x, options = forward.batch.x, forward.options
    rows = torch.empty_like(classes, dtype=torch.int64)
    out = (rows, x.new_empty(classes.shape), torch.empty_like(x))
    number, limit = logit_functions.function_of(forward)
    inputs = (x, forward.weight, forward.bias, classes, weight)
    function = _Function(forward.curriculum, limit)
    forms = (options.unit_weights, options.sub_centers, number)
    launch(_sum_drawn, x.shape, inputs, out, function, classes.shape[1], *forms)
    return out
