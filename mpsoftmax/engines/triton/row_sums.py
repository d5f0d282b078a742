"""The targets' and the draws' terms of a gradient, added up for each row of the weight."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mpsoftmax.engines.blocks import ExtraTerms
from mpsoftmax.engines.triton.class_rows import ClassRows, GradientTerms
from mpsoftmax.engines.triton.whole_rows import launch, row_tile


class RowSums(NamedTuple):
    places: Tensor  # (rows,) each row's place in `sums`, or -1 if it has no term
    sums: Tensor
    sorted_rows: Tensor  # of the terms

    @classmethod
    def of(cls, terms: ExtraTerms) -> RowSums:
        x, rows, picks = terms.x, terms.lead.blocks[-1].stop, None
        places = torch.full((rows,), -1, dtype=torch.int32, device=x.device)
        targets = terms.targets if terms.centers is None else terms.targets + terms.centers
        slopes = terms.target_slopes.contiguous()
        if terms.drawn is not None:
            own = (targets, torch.arange(len(x), device=x.device), slopes)
            targets, picks, slopes = map(torch.cat, zip(own, terms.drawn))
        # A radix sort's time follows its keys' width.
        targets, order = (targets.int() if rows < 2**31 else targets).sort(stable=True)
        by_row = picks is not None and len(targets) > rows
        sums = x.new_empty((rows if by_row else len(targets), x.shape[1]))
        arrays = (x, picks, slopes, targets, order, sums, places)
        launch(_sum_terms, (len(targets), x.shape[1]), arrays, by_row)
        return cls(places, sums, targets)

    def as_block(self, rows: ClassRows) -> tuple[ClassRows, GradientTerms]:
        """A block of just these rows, each in use at its first place among the sorted terms."""
        listed = self.sorted_rows.long().clamp_(min=0)
        places = torch.arange(len(listed), dtype=torch.int32, device=listed.device)
        first = (self.places[listed] == places).float()
        terms = GradientTerms(None, 0, places, self.sums, None)
        return rows._replace(sample=listed, in_use=first), terms


def reaches_few_rows(terms: ExtraTerms) -> bool:
    """Whether the gradient is zero but for fewer terms than the weight has rows."""
    if terms.exact or terms.smoothing is not None or terms.drawn is None:
        return False
    return len(terms.targets) + len(terms.drawn.rows) <= len(terms.lead.weight)


@triton.jit(do_not_specialize=["count"])
def _sum_terms(
    arrays: tl.tuple, BY_ROW: tl.constexpr, count: tl.tensor, TILING: tl.constexpr
) -> None:
    """Add up `x[picks] * slopes` for each of the sorted `targets`, in order and without atomics.

    The sum goes to its first place in that order, or to its row, and that place to `sum_places`.
    """
    x, picks, slopes, targets, order, sums, sum_places = arrays
    places, columns, real, _ = row_tile(count, TILING)
    target = tl.load(targets + places, real, -1)
    first = (target >= 0) & (target != tl.load(targets + places - 1, real & (places > 0), -1))
    total, member, adding = tl.zeros((TILING.rows, TILING.columns), tl.float32), places, first
    while tl.max(adding.to(tl.int32)) > 0:
        term = tl.load(order + member, adding, 0)
        row = term if picks is None else tl.load(picks + term, adding, 0)
        terms = tl.load(x + row * TILING.width + columns, adding & (columns < TILING.width), 0.0)
        total += terms * tl.load(slopes + term, adding, 0.0)
        member += 1
        adding &= tl.load(targets + member, adding & (member < count), -1) == target
    if BY_ROW:
        places = target.to(tl.int64)
    tl.store(sums + places * TILING.width + columns, total, first & (columns < TILING.width))
    tl.store(sum_places + target, places, first)
