"""`ShardedSoftmaxHead` as a PyTorch module."""

from __future__ import annotations

import math
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mpsoftmax.core import checks
from mpsoftmax.core.arguments import Argument, HeadArguments
from mpsoftmax.core.checkpoint import PathLike
from mpsoftmax.core.initial import random_rows
from mpsoftmax.core.margins import Margin
from mpsoftmax.core.matrix import ClassMatrix, SamplingState, fill
from mpsoftmax.core.options import Options
from mpsoftmax.core.partition import shard_ranges
from mpsoftmax.core.predict import checked_k, predict
from mpsoftmax.core.scores import RowScores
from mpsoftmax.core.shard import Shard
from mpsoftmax.core.team import raise_on_all_ranks, require_same
from mpsoftmax.engines.choice import engine_name, make_shard
from mpsoftmax.engines.operand_copy import operand_copy_of
from mpsoftmax.torch.distributed.collectives import OneRank, Ranks, ranks_of
from mpsoftmax.torch.distributed.placement import Placement, refuse_dtensor
from mpsoftmax.torch.gradient import DeferredGradient
from mpsoftmax.torch.saving import migrations, state_dicts
from mpsoftmax.torch.saving.state_tensors import Rows
from mpsoftmax.torch.step import graphs, inputs
from mpsoftmax.torch.step.call import Call
from mpsoftmax.torch.step.device_checks import LaterChecks
from mpsoftmax.torch.step.function import HeadFunction
from mpsoftmax.torch.step.kind import REDUCTIONS, CallKinds, CallMode
from mpsoftmax.torch.step.recompute import DeviceSamplingState, RecentCalls, recomputing


class ShardedSoftmaxHead(HeadArguments, torch.nn.Module):
    """A last layer and its cross-entropy, with the classes split over the ranks of a group.

    Keep it outside `DistributedDataParallel`, or call `keep_sharded`. Every rank calls each method,
    with its own rows. docs/reference.md lists the arguments.

    >>> from mpsoftmax import ArcFace
    >>> head = ShardedSoftmaxHead(1000, 16, margin=ArcFace(), seed=0)
    >>> head(torch.randn(4, 16), torch.tensor([3, 1, 4, 999]), reduction="none").shape
    torch.Size([4])
    """

    bias: torch.nn.Parameter | None
    class_range: Tensor
    in_features = Argument("width")
    weight_dtype = Argument()
    fixed_batch = Argument("_fixed_batch")
    process_group = Argument("_process_group")
    device = Argument("_device")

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
        sub_centers: int = 1,
        interclass_threshold: float | None = None,
        softcap: float | None = None,
        reduction: str = "mean",
        fixed_batch: bool = False,
        engine: str = "auto",
        compute_dtype: torch.dtype | str | None = None,
        weight_dtype: torch.dtype | str = "float32",
        memory_budget: int | None = None,
        seed: int | None = None,
        process_group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self._ranks = ranks = ranks_of(process_group)
        self._follows_default_group = process_group is None
        checked = partial(
            Options,
            num_classes=num_classes,
            width=in_features,
            margin=margin,
            bias=bool(bias),
            normalize_embeddings=normalize_embeddings,
            sample_rate=sample_rate,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            sub_centers=sub_centers,
            interclass_threshold=interclass_threshold,
            softcap=softcap,
            engine=engine,
            compute_dtype=compute_dtype,
            weight_dtype=weight_dtype,
            memory_budget=memory_budget,
            seed=seed,
        )
        self._options = options = raise_on_all_ranks(ranks, checked)
        self.reduction, self._fixed_batch = reduction, bool(fixed_batch)
        require_same(ranks, self._shared_settings())
        checks.one_of("reduction", reduction, REDUCTIONS)
        self._classes = shard_ranges(options.num_classes, ranks.size)[ranks.rank]
        drawn = int(torch.randint(2**62, (), device="cpu")) if seed is None else options.seed
        sampling = DeviceSamplingState if fixed_batch else SamplingState
        self._sampling: SamplingState = sampling(ranks.allgather(drawn)[0])

        def empty(*shape: int, dtype: str = "float32") -> Tensor:
            return torch.empty(shape, dtype=getattr(torch, dtype), device=device)

        self.weight = torch.nn.Parameter(
            empty(len(self._classes), *options.class_shape, dtype=options.weight_dtype)
        )
        self.register_parameter(
            "bias", torch.nn.Parameter(empty(len(self._classes))) if bias else None
        )
        self.register_buffer("class_range", empty(2).long())
        self.register_buffer("norm_statistics", None)
        if state := options.margin_state:
            self.register_buffer(state.name, empty(len(state.initial)))
        self._start_afresh()
        if not self.weight.is_meta:
            self.reset_parameters()

    def _shared_settings(self) -> dict[str, Any]:
        own = {"reduction": self.reduction, "fixed_batch": self._fixed_batch}
        return self._options.shared_settings | own

    def _start_afresh(self) -> None:
        """What a copy of the head does not inherit: the engine, the optimizer and past calls."""
        self._shard: Shard | None = None
        self._deferred: Callable[[], DeferredGradient | None] | None = None
        self._rows, self._placement = Rows(self._classes, self.num_classes), Placement(self)
        self._fixed_batches, self._recent_calls = inputs.FixedBatches(), RecentCalls()
        self._later_checks, self._in_users_graph = LaterChecks(), False
        self._call_kinds = CallKinds()

    def _move_to_ranks(self, ranks: Ranks | OneRank, arrays: list[Tensor]) -> None:
        """Hold other classes from now on, in the same parameters and for the same optimizers."""
        deferred = self._deferred
        self.zero_grad()
        self._ranks, self._classes = ranks, shard_ranges(self.num_classes, ranks.size)[ranks.rank]
        for parameter, array in zip(self._own_parameters(), arrays, strict=True):
            parameter.data = array
        self.class_range.copy_(torch.tensor([self._classes.start, self._classes.stop]))
        self._start_afresh()
        self._deferred = deferred

    @torch.no_grad()
    def reset_parameters(self) -> None:
        width = math.prod(self._options.class_shape)
        (shard,) = self._matrix().shards
        empty = _pinned_array if shard.weight.is_cuda else None
        rows = random_rows(self._sampling.seed, self._classes, width, empty=empty)
        fill(shard, shard.weight, rows)
        self.class_range.copy_(torch.tensor([self._classes.start, self._classes.stop]))
        if self.bias is not None:
            self.bias.zero_()
        if state := self._options.margin_state:
            self.get_buffer(state.name).copy_(torch.tensor(state.initial))

    def _assign(self, options: Options) -> None:
        if self._in_users_graph and options != self._options:
            warnings.warn(
                "a CUDA graph keeps the head's old arguments: capture it again", stacklevel=4
            )
        self._options = options

    @property
    def _process_group(self) -> dist.ProcessGroup | None:
        return getattr(self._ranks, "group", None)

    @property
    def _device(self) -> torch.device:
        return self.weight.device

    @property
    def engine(self) -> str:
        """`"native"` or `"triton"`: what runs on the head's present device."""
        return engine_name(self._options.engine, self.weight.device)

    @torch.compiler.disable
    def forward(self, embeddings: Tensor, labels: Tensor, reduction: str | None = None) -> Tensor:
        """The loss of this rank's (..., D) embeddings and (...) labels.

        `"mean"` and `"sum"` cover all ranks' rows, and `"none"` gives this rank's.
        """
        reduction = reduction or self.reduction
        loss = self._call(embeddings, labels, reduction)
        return loss.reshape(embeddings.shape[:-1]) if reduction == "none" else loss

    @torch.compiler.disable
    def scores(self, embeddings: Tensor, labels: Tensor) -> RowScores:
        """What a loss of your own needs for this rank's rows, without the margin.

        As with `reduction="none"`, the objective is the mean over the ranks of what each calls
        `backward` on.
        """
        table = self._call(embeddings, labels, "none", for_scores=True)
        if self.ignore_index is not None:
            # Unlike a factor of 0, this also stops a NaN that a loss makes of an ignored row.
            table = table.where(labels.reshape(-1, 1) != self.ignore_index, table.detach())
        target, others, highest = table.reshape(*embeddings.shape[:-1], 3).unbind(-1)
        return RowScores(target, others, highest.detach())

    def _call(
        self, embeddings: Tensor, labels: Tensor, reduction: str, for_scores: bool = False
    ) -> Tensor:
        """The reduced loss, or the (b,) losses or (b, 3) scores."""
        options, parameters = self._options, self._own_parameters()
        training, device = self.training, parameters[0].device
        recording, first_run = torch.is_grad_enabled(), not recomputing()
        learning = recording and (parameters[0].requires_grad or parameters[-1].requires_grad)
        fixed, capturing = self._fixed_batch and training, graphs.capturing(device)
        mode = CallMode(
            options, device, reduction, for_scores, training, recording, learning, first_run, fixed
        )
        deferred = self._deferred_gradient() if learning else None
        if not capturing:
            self._raise_for_earlier_calls(deferred if first_run else None)
        describe = partial(self._call_kinds.local_batch, mode, embeddings, labels)
        agreement = self._start_agreeing(describe, capturing, fixed)
        # While the hosts talk:
        dtype, shard = inputs.product_dtype(embeddings, options), self._bound_shard(parameters)
        deferred = deferred if deferred is not None and deferred.takes(parameters) else None
        probe = None if deferred is None else deferred.probe_for_loss()
        whole = agreement()
        if learning and first_run and not capturing:
            self._placement.check_training(self, deferred is not None)
        x = embeddings if embeddings.ndim == 2 else embeddings.flatten(0, -2)
        if whole.wants_gradient and not x.requires_grad:
            # The other ranks' backward passes need this one's.
            x = x.detach().requires_grad_()
        if not any(whole.sizes):
            nothing = x.float().sum(1)
            if reduction != "none":
                return getattr(nothing, reduction)()
            return nothing[:, None].expand(0, 3) if for_scores else nothing

        key, state = None, self._margin_state()
        changes_with_calls = training and (options.sample_rate < 1 or state is not None)
        if training and first_run:
            key = self._next_key(device)
        elif changes_with_calls:
            past = self._recent_calls.find(x, labels, self._ranks)
            key, state = past.key, past.margin_state
        kind, later = self._call_kinds.kind(mode, whole, dtype, shard), self._later_checks
        call = Call(shard, self._ranks, kind, key, state, deferred, later, capturing)
        sources = parameters if probe is None else [probe.tensor]
        result = HeadFunction.apply(call, probe, labels, x, *sources)
        if changes_with_calls and first_run and not capturing:
            self._recent_calls.add(x, labels, key, state)
        return result

    def _raise_for_earlier_calls(self, deferred: DeferredGradient | None) -> None:
        with self._ranks.failures:
            self._later_checks.raise_due()
            if deferred is not None:
                deferred.check_in_charge()

    def _start_agreeing(
        self, describe: Callable[[], inputs.LocalBatch], capturing: bool, fixed: bool = False
    ) -> inputs.Agreement:
        def checked() -> inputs.LocalBatch:
            self._placement.check(self)
            return describe()

        if capturing:
            if not fixed:
                raise ValueError(
                    "a CUDA graph can hold only training calls of a head with fixed_batch=True"
                )
            self._in_users_graph = True
        start = self._fixed_batches.start_agreeing if fixed else inputs.start_agreeing
        return start(self._ranks, self._options, checked)

    def _next_key(self, device: torch.device) -> Tensor | int | None:
        sampling, sampled = self._sampling, self._options.sample_rate < 1
        if isinstance(sampling, DeviceSamplingState):
            return sampling.next_key_on(device) if sampled else None
        if sampled:
            return sampling.next_key()
        sampling.calls += 1
        return None

    @torch.compiler.disable
    @torch.no_grad()
    def predict(self, embeddings: Tensor, k: int = 1) -> tuple[Tensor, Tensor]:
        """The `k` best classes of each row and their logits, without the margin."""
        options = self._options

        def describe() -> inputs.LocalBatch:
            rows = inputs.check_embeddings(embeddings, options, self.weight.device)
            return inputs.LocalBatch(rows, mode=-checked_k(k, options))

        sizes, shard = self._start_agreeing(describe, capturing=False)().sizes, self._bound_shard()
        x, shape = embeddings.reshape(-1, options.width).float(), (*embeddings.shape[:-1], k)
        if not any(sizes):
            return x.new_empty(shape, dtype=torch.int64), x.new_empty(shape)
        dtype = inputs.product_dtype(embeddings, options)
        with self._ranks.failures, torch.autocast(x.device.type, enabled=False):
            exchange = self._ranks.exchange(shard.ops, sizes)
            classes, scores = predict([shard], exchange, options, x, k, dtype)
        return classes.reshape(shape), scores.reshape(shape)

    def get_weight(self) -> np.ndarray:
        """The whole (C, D) matrix, or (C, K, D) with sub-centres, on the host."""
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

    def _own_parameters(self) -> list[Tensor]:
        weight, bias = self.weight, self.bias
        return [weight] if bias is None else [weight, bias]

    def _defer_gradient(self) -> DeferredGradient:
        """For as long as the result lives, backward passes go to it and no gradient is stored."""
        deferred = self._deferred_gradient() or DeferredGradient(self._own_parameters())
        self._deferred = weakref.ref(deferred)
        return deferred

    def _deferred_gradient(self) -> DeferredGradient | None:
        return None if self._deferred is None else self._deferred()

    def _end_step(self) -> None:
        if deferred := self._deferred_gradient():
            deferred.clear()
            deferred.bypassed_by = None
        self._later_checks.end_step()

    def _follow_new_parameters(self) -> None:
        """`to_empty` and `load_state_dict(assign=True)` replace the parameters."""
        if deferred := self._deferred_gradient():
            deferred.follow(self._own_parameters())

    def _bound_shard(self, parameters: list[Tensor] | None = None) -> Shard:
        """The engine, pointed at the parameters as they are now."""
        parameters = parameters or self._own_parameters()
        weight, dtype = parameters[0], self._options.weight_dtype
        if weight.dtype != getattr(torch, dtype) or not weight.is_contiguous():
            raise TypeError(f"the head's weight must stay contiguous {dtype}, not {weight.dtype}")
        if self._shard is None or self._shard.weight.device != weight.device:
            self._shard = make_shard(self.engine, weight.device, self._classes, self._options)
        if self._in_users_graph:
            operand_copy_of(self._shard).allowed = False
        if (deferred := self._deferred_gradient()) is not None:
            self._shard.budget.copies_to_come = deferred.state_copies
        return _bind(self._shard, parameters)

    def _matrix(self) -> ClassMatrix:
        # A native shard, since weights may be read and written where the engine cannot run.
        shard = make_shard("native", self.weight.device, self._classes, self._options)
        _bind(shard, self._own_parameters())
        return ClassMatrix(
            self._options, [shard], self._ranks, self._sampling, self._margin_state()
        )

    def _margin_state(self) -> Tensor | None:
        state = self._options.margin_state
        return self.get_buffer(state.name) if state else None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias"):
            refuse_dtensor(value)
        super().__setattr__(name, value)

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if not keep_vars:
            state_dicts.mark(self, state, prefix)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        state_dicts.fit(self, state, prefix, metadata)
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self._follow_new_parameters()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Follow a parent to another device, but keep the types when it is cast."""

        def move_only(tensor: Tensor) -> Tensor:
            trial = fn(tensor.new_empty(0))
            return fn(tensor) if trial.dtype == tensor.dtype else tensor.to(trial.device)

        self._shard = None
        super()._apply(move_only, recurse)
        self._follow_new_parameters()
        return self

    def __getstate__(self) -> dict[str, Any]:
        fresh = ("_shard", "_deferred", "_recent_calls", "_later_checks", "_rows", "_placement")
        return super().__getstate__() | dict.fromkeys((*fresh, "_call_kinds"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrations.pickled_head(state))
        self._start_afresh()


def _bind(shard: Shard, parameters: list[Tensor]) -> Shard:
    shard.weight = parameters[0].detach()
    shard.bias = parameters[1].detach() if len(parameters) > 1 else None
    return shard


def _pinned_array(shape: tuple[int, ...]) -> np.ndarray:
    """Host memory that a GPU reads by itself, which leaves the cores to other work."""
    return torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=True).numpy()


def _on_host(value: Any) -> Any:
    return value.detach().float().cpu().numpy() if isinstance(value, Tensor) else value
