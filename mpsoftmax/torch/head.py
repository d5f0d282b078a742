"""`ShardedSoftmaxHead` as a PyTorch module."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mpsoftmax.core import checks
from mpsoftmax.core.checkpoint import PathLike
from mpsoftmax.core.initial import random_rows
from mpsoftmax.core.margins import Margin
from mpsoftmax.core.matrix import ClassMatrix, SamplingState
from mpsoftmax.core.options import Options
from mpsoftmax.core.partition import as_slice, shard_ranges
from mpsoftmax.core.predict import checked_k, predict
from mpsoftmax.core.scores import CallSettings
from mpsoftmax.core.shard import Shard
from mpsoftmax.engines.choice import engine_name, make_shard
from mpsoftmax.torch import batch
from mpsoftmax.torch.call import Call
from mpsoftmax.torch.collectives import ranks_of
from mpsoftmax.torch.deferred import DeferredGradient

_REDUCTIONS = ("mean", "sum", "none")


class ShardedSoftmaxHead(torch.nn.Module):
    """A last layer and its cross-entropy, with the classes split over the ranks of a group.

    Keep it outside `DistributedDataParallel`. Every rank calls each method, with its own rows.
    docs/reference.md lists the arguments.

    >>> from mpsoftmax import ArcFace
    >>> head = ShardedSoftmaxHead(1000, 16, margin=ArcFace(), seed=0)
    >>> head(torch.randn(4, 16), torch.tensor([3, 1, 4, 999]), reduction="none").shape
    torch.Size([4])
    """

    bias: torch.nn.Parameter | None
    class_range: Tensor
    norm_statistics: Tensor | None

    def __init__(
        self,
        num_classes: int,
        in_features: int,
        *,
        margin: Margin | None = None,
        bias: bool = False,
        normalize_embeddings: bool = True,
        sample_rate: float = 1.0,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        engine: str = "auto",
        compute_dtype: torch.dtype | str | None = None,
        memory_budget: int | None = None,
        seed: int | None = None,
        process_group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self._options = options = Options(
            num_classes, in_features, margin, bool(bias), normalize_embeddings, sample_rate,
            ignore_index, label_smoothing, engine, compute_dtype, memory_budget, seed,
        )  # fmt: skip
        checks.one_of("reduction", reduction, _REDUCTIONS)
        self.num_classes, self.in_features = options.num_classes, options.width
        self.reduction = reduction
        self._ranks = ranks_of(process_group)
        self._classes = shard_ranges(self.num_classes, self._ranks.size)[self._ranks.rank]
        drawn = int(torch.randint(2**62, (), device="cpu")) if seed is None else options.seed
        self._sampling = SamplingState(self._ranks.allgather(drawn)[0])
        self._shard: Shard | None = None
        self._deferred: Callable[[], DeferredGradient | None] | None = None
        self._checked_range: tuple[int, int] | None = None

        def empty(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=torch.float32, device=device)

        self.weight = torch.nn.Parameter(empty(len(self._classes), self.in_features))
        self.register_parameter(
            "bias", torch.nn.Parameter(empty(len(self._classes))) if bias else None
        )
        self.register_buffer("class_range", empty(2).long())
        self.register_buffer("norm_statistics", None)
        if state := options.margin_state:
            self.register_buffer(state.name, empty(len(state.initial)))
        if not self.weight.is_meta:
            self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for rows, values in random_rows(self._sampling.seed, self._classes, self.in_features):
            self.weight[as_slice(rows, self._classes.start)] = torch.from_numpy(values)
        self.class_range.copy_(torch.tensor([self._classes.start, self._classes.stop]))
        if self.bias is not None:
            self.bias.zero_()
        if state := self._options.margin_state:
            self.get_buffer(state.name).copy_(torch.tensor(state.initial))

    @property
    def engine(self) -> str:
        """`"native"` or `"triton"`: what runs on the head's present device."""
        return engine_name(self._options.engine, self.weight.device)

    @torch.compiler.disable
    def forward(self, embeddings: Tensor, labels: Tensor, reduction: str | None = None) -> Tensor:
        """The loss of this rank's (..., D) embeddings and (...) labels.

        `"mean"` and `"sum"` cover all ranks' rows, and `"none"` gives this rank's.
        """
        options, reduction, deferred = (
            self._options,
            reduction or self.reduction,
            self._deferred_gradient(),
        )
        recording = torch.is_grad_enabled()
        learning = recording and any(
            p is not None and p.requires_grad for p in (self.weight, self.bias)
        )
        if deferred is not None:
            deferred.check_finished_steps()

        def describe() -> batch.LocalBatch:
            self._check_range()
            checks.one_of("reduction", reduction, _REDUCTIONS)
            rows = batch.check_embeddings(embeddings, options, self.weight.device)
            batch.check_labels(labels, embeddings, options)
            mode = self.training + 2 * recording + 4 * learning + 8 * _REDUCTIONS.index(reduction)
            wants = recording and embeddings.requires_grad
            return batch.LocalBatch(rows, wants, labels.is_floating_point(), mode)

        whole = batch.agree(self._ranks, describe)
        x = embeddings if embeddings.ndim == 2 else embeddings.flatten(0, -2)
        if whole.wants_gradient and not x.requires_grad:
            # The other ranks' backward passes need this one's.
            x = x.detach().requires_grad_()
        if not any(whole.sizes):
            nothing = x.float().sum(1).reshape(embeddings.shape[:-1])
            return nothing if reduction == "none" else getattr(nothing, reduction)()

        shard, deferred = self._bound_shard(), deferred if learning else None
        exchange = self._ranks.exchange(shard.ops, whole.sizes)
        dtype, key = (
            batch.product_dtype(embeddings, options),
            self._sampling.next_key(self.training),
        )
        request = CallSettings(
            options, dtype, self.training, whole.wants_gradient, learning, key, self._margin_state()
        )
        tracks = self.training and options.margin_state is not None
        with batch.shared_classes(
            exchange, labels, whole, options.labels, deferred, check_first=tracks
        ) as all_labels:
            call = Call(shard, self._ranks, exchange, all_labels, request, reduction, deferred)
            loss = call.apply(x, self.weight, self.bias)
        return loss.reshape(embeddings.shape[:-1]) if reduction == "none" else loss

    @torch.compiler.disable
    @torch.no_grad()
    def predict(self, embeddings: Tensor, k: int = 1) -> tuple[Tensor, Tensor]:
        """The `k` best classes of each row and their logits, without the margin."""
        options = self._options

        def describe() -> batch.LocalBatch:
            rows = batch.check_embeddings(embeddings, options, self.weight.device)
            return batch.LocalBatch(rows, mode=-checked_k(k, options))

        sizes, shard = batch.agree(self._ranks, describe).sizes, self._bound_shard()
        x, shape = embeddings.reshape(-1, options.width).float(), (*embeddings.shape[:-1], k)
        if not any(sizes):
            return x.new_empty(shape, dtype=torch.int64), x.new_empty(shape)
        dtype = batch.product_dtype(embeddings, options)
        with torch.autocast(x.device.type, enabled=False):
            exchange = self._ranks.exchange(shard.ops, sizes)
            classes, scores = predict([shard], exchange, options, x, k, dtype)
        return classes.reshape(shape), scores.reshape(shape)

    def get_weight(self) -> np.ndarray:
        """The whole (C, D) matrix, on the host."""
        return self._matrix().get("weight")

    def set_weight(self, weight: Any) -> None:
        self._matrix().set("weight", _on_host(weight))

    def get_bias(self) -> np.ndarray:
        return self._matrix().get("bias")

    def set_bias(self, bias: Any) -> None:
        self._matrix().set("bias", _on_host(bias))

    def save(self, directory: PathLike) -> None:
        """Write a checkpoint that loads on any shard count, in either framework."""
        self._matrix().save(directory)

    def load(self, directory: PathLike, *, allow_fewer_classes: bool = False) -> None:
        """With `allow_fewer_classes`, a smaller head's checkpoint fills the first classes."""
        self._matrix().load(directory, allow_fewer_classes)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if (deferred := self._deferred_gradient()) is not None:
            deferred.clear()

    def extra_repr(self) -> str:
        return f"{self.num_classes}, {self.in_features}, margin={self._options.margin}"

    def _hand_gradient_to(self, deferred: DeferredGradient) -> None:
        """For as long as `deferred` lives, backward passes go to it and no gradient is stored."""
        self._deferred = weakref.ref(deferred)

    def _deferred_gradient(self) -> DeferredGradient | None:
        return None if self._deferred is None else self._deferred()

    def _bound_shard(self) -> Shard:
        """The engine, pointed at the parameters as they are now."""
        weight, deferred = self.weight, self._deferred_gradient()
        if weight.dtype != torch.float32 or not weight.is_contiguous():
            raise TypeError(f"the head's weight must stay contiguous float32, not {weight.dtype}")
        if self._shard is None or self._shard.weight.device != weight.device:
            self._shard = make_shard(self.engine, weight.device, self._classes, self._options)
        if deferred is not None:
            self._shard.budget.copies_to_come = deferred.state_copies
        return self._bind(self._shard)

    def _bind(self, shard: Shard) -> Shard:
        shard.weight = self.weight.detach()
        shard.bias = None if self.bias is None else self.bias.detach()
        return shard

    def _matrix(self) -> ClassMatrix:
        # A native shard, since weights may be read and written where the engine cannot run.
        shard = self._bind(make_shard("native", self.weight.device, self._classes, self._options))
        return ClassMatrix(
            self._options, [shard], self._ranks, self._sampling, self._margin_state()
        )

    def _margin_state(self) -> Tensor | None:
        state = self._options.margin_state
        return self.get_buffer(state.name) if state else None

    def _check_range(self) -> None:
        """DDP would overwrite every shard with rank 0's, and this buffer with it."""
        if self._ranks.size == 1:
            return
        seen = (id(self.class_range), self.class_range._version)
        if seen != self._checked_range and self.class_range[0] != self._classes.start:
            raise ValueError(
                f"rank {self._ranks.rank}'s shard was overwritten with another rank's: keep the "
                "head outside DistributedDataParallel"
            )
        self._checked_range = seen

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        mine = [self._classes.start, self._classes.stop]
        stored = state_dict.get(prefix + "class_range")
        if stored is not None and stored.tolist() != mine:
            raise ValueError(
                f"the state dict holds classes {stored.tolist()}, and this rank holds {mine}: "
                "use head.save and head.load to change the number of ranks"
            )
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Follow a parent to another device, but stay float32 when it is cast."""

        def move_only(tensor: Tensor) -> Tensor:
            trial = fn(tensor.new_empty(0))
            return fn(tensor) if trial.dtype == tensor.dtype else tensor.to(trial.device)

        self._shard = None
        return super()._apply(move_only, recurse)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no optimizer, and builds its own engine."""
        return {**super().__getstate__(), "_shard": None, "_deferred": None}


def _on_host(value: Any) -> Any:
    return value.detach().float().cpu().numpy() if isinstance(value, Tensor) else value
