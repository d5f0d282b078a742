"""The backward passes that wait for an optimizer, and the ways to use their summed gradient."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from mpsoftmax.core.engine import Update
from mpsoftmax.core.ops import Array, Index, Ops, as_rows
from mpsoftmax.core.partition import as_slice
from mpsoftmax.core.passes import BackwardPass, Gradient, LookupPass, Pass
from mpsoftmax.core.shard import Shard, interleave


class GradientPart(NamedTuple):
    rows: Index  # or a slice
    gradient: Gradient
    # Listed rows are sorted and may repeat. This gives each one's first place, which has its sum.
    first_places: Index = None


class PassQueue:
    """One shard's backward passes since the last step."""

    def __init__(self, passes: Iterable[Pass] = ()) -> None:
        self._passes = list(passes)
        # Factors not yet applied, by the number of passes that they cover.
        self._factors: dict[int, Array] = {}

    def __len__(self) -> int:
        return len(self._passes)

    def add(self, new: Pass) -> None:
        self._passes.append(new)

    def scale(self, factor: Array) -> None:
        """Multiply the gradient so far. It takes the same time however many passes wait."""
        earlier = self._factors.get(len(self))
        self._factors[len(self)] = factor if earlier is None else earlier * factor

    def passes(self) -> list[Pass]:
        factor = None
        for count in range(len(self), 0, -1) if self._factors else ():
            if count in self._factors:
                factor = self._factors[count] if factor is None else factor * self._factors[count]
            if factor is not None:
                self._passes[count - 1].grad_output = self._passes[count - 1].grad_output * factor
        self._factors = {}
        return self._passes

    def clear(self) -> None:
        self._passes, self._factors = [], {}

    def _split(self) -> tuple[list[BackwardPass], list[BackwardPass], list[LookupPass]]:
        """The losses over all classes, those over a sample, and the lookups."""
        losses = [p for p in self.passes() if isinstance(p, BackwardPass)]
        lookups = [p for p in self._passes if isinstance(p, LookupPass)]
        dense = [p for p in losses if p.forward.sample is None]
        return dense, [p for p in losses if p.forward.sample is not None], lookups

    def sampled_rows(self, shard: Shard) -> list[Index] | None:
        """The rows that each pass reaches, or None if a step must touch every row."""
        dense, sampled, lookups = self._split()
        if dense or not sampled:
            return None
        rows = [_sample_rows(backward) for backward in sampled]
        return rows + [shard.ops.xp.where(p.rows < 0, rows[0][:1], p.rows) for p in lookups]

    def store(self, shard: Shard, out: Gradient, *, add: bool) -> Iterator[None]:
        """Write or add the gradient to arrays of the shard's size, yielding between blocks."""
        (dense, sampled, lookups), out = self._split(), out._replace(weight=as_rows(out.weight))
        for array in out if not (add or dense) else ():
            if array is not None:
                array[:] = 0
        blocks = shard.engine.weight_gradient(dense, None if add else out.weight) if dense else ()
        for block, gradient in blocks:
            if add:
                weight = out.weight[as_slice(block)]
                weight += gradient.weight
            if out.bias is not None:
                bias = out.bias[as_slice(block)]
                shard.ops.copy(bias + gradient.bias if add else gradient.bias, bias)
            yield
        for backward in sampled:
            _add_sampled(shard, backward, out, _sample_rows(backward))
            yield
        for lookup in lookups:
            shard.ops.add_rows(out.weight, lookup.rows, lookup.grad_output)

    def sampled_part(self, shard: Shard) -> GradientPart:
        """The whole gradient of passes that have `sampled_rows`, in memory that follows those."""
        ops, (_, sampled, lookups) = shard.ops, self._split()
        rows = ops.index_sort(ops.index_concat(self.sampled_rows(shard) or []))
        gradient = _zeros(shard, rows.shape[0])
        for backward in sampled:
            places = ops.xp.searchsorted(rows, _sample_rows(backward))
            _add_sampled(shard, backward, gradient, places)
        for lookup in lookups:
            places = ops.xp.where(lookup.rows < 0, -1, ops.xp.searchsorted(rows, lookup.rows))
            ops.add_rows(gradient.weight, places, lookup.grad_output)
        return GradientPart(rows, gradient, ops.xp.searchsorted(rows, rows))

    def parts(self, shard: Shard) -> Iterator[GradientPart]:
        """The gradient a part at a time, in as little memory as the passes allow."""
        ops, (dense, sampled, lookups) = shard.ops, self._split()
        if sampled and not dense:
            yield self.sampled_part(shard)
        elif dense and not sampled:
            for block, gradient in shard.engine.weight_gradient(dense):
                for lookup in lookups:
                    ops.add_rows(gradient.weight, lookup.rows - block.start, lookup.grad_output)
                yield GradientPart(as_slice(block), gradient)
        else:
            gradient = _zeros(shard, as_rows(shard.weight).shape[0])
            interleave([self.store(shard, gradient, add=True)])
            yield GradientPart(slice(None), gradient)

    def norm(self, shard: Shard, roles: Sequence[str]) -> Array:
        """Of the gradient of "weight", "bias" or both. It costs a product that `step` repeats."""
        parts = (getattr(part.gradient, role) for part in self.parts(shard) for role in roles)
        return shard.ops.norm(shard.ops.stack([shard.ops.norm(part) for part in parts]))

    def norm_of_factors(self, ops: Ops) -> Array:
        """It takes no product, is the same on every shard, and is finite if the gradient is."""
        norms = []
        for each in self.passes():
            if isinstance(each, LookupPass):
                norms.append(ops.norm(each.grad_output))
            else:
                forward = each.forward
                slopes = ops.norm(forward.slopes * each.grad_output)
                # An ignored row's slopes are 0, whatever its exponentials are.
                norms += [slopes * ops.norm(forward.batch.x), ops.norm(forward.others * 0)]
        return ops.norm(ops.stack(norms))

    def step(self, shard: Shard, weight: Update | None, bias: Update | None) -> None:
        """Apply the gradient without storing it. A frozen array has no update."""
        dense, sampled, _ = self._split()
        one_loop = len(dense) == len(self) or len(sampled) == len(self) == 1
        if weight and one_loop and shard.engine.update(dense or sampled, weight, bias):
            return
        for rows, part, places in self.parts(shard):
            for update, array, values in zip((weight, bias), (shard.weight, shard.bias), part):
                if update is not None:
                    update.apply(array, values if places is None else values[places], rows)


def _sample_rows(backward: BackwardPass) -> Index:
    assert backward.forward.sample is not None
    return backward.forward.sample.rows


def _zeros(shard: Shard, rows: int) -> Gradient:
    bias = None if shard.bias is None else shard.ops.full((rows,), 0)
    return Gradient(shard.ops.full((rows, shard.weight.shape[-1]), 0), bias)


def _add_sampled(shard: Shard, backward: BackwardPass, out: Gradient, places: Index) -> None:
    for block, gradient in shard.engine.weight_gradient([backward]):
        shard.ops.add_rows(out.weight, places[as_slice(block)], gradient.weight)
        if out.bias is not None:
            column = gradient.bias.reshape((-1, 1))
            shard.ops.add_rows(out.bias.reshape((-1, 1)), places[as_slice(block)], column)
