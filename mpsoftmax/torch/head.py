"""`ShardedSoftmaxHead` as a PyTorch module."""

from __future__ import annotations

import copy
import math
import warnings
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
from mpsoftmax.core.matrix import SamplingState
from mpsoftmax.core.named_arrays import fill
from mpsoftmax.core.options import Options
from mpsoftmax.core.scores import RowScores
from mpsoftmax.core.team import raise_on_all_ranks, require_same
from mpsoftmax.engines.choice import engine_name
from mpsoftmax.torch.distributed.collectives import OneRank, ranks_of
from mpsoftmax.torch.distributed.placement import refuse_replacement
from mpsoftmax.torch.saving import migrations, state_dicts
from mpsoftmax.torch.state import HeadState
from mpsoftmax.torch.step import ranking
from mpsoftmax.torch.step.caller import Caller
from mpsoftmax.torch.step.kind import REDUCTIONS
from mpsoftmax.torch.step.recompute import DeviceSamplingState

# What a copy or a pickle keeps of the `HeadState`.
_STORED = ("options", "ranks", "sampling", "fixed_batch", "follows_default_group")


class ShardedSoftmaxHead(HeadArguments, torch.nn.Module):
    """A last layer and its cross-entropy, with the classes split over the ranks of a group.

    Keep it outside `DistributedDataParallel`, or call `keep_sharded`. Every rank calls each method,
    with its own rows. docs/reference.md lists the arguments.

    >>> from mpsoftmax import ArcFace
    >>> head = ShardedSoftmaxHead(1000, 16, margin=ArcFace(), seed=0)
    >>> head(torch.randn(4, 16), torch.tensor([3, 1, 4, 999]), reduction="none").shape
    torch.Size([4])
    """

    weight: torch.nn.Parameter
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
        gradient_samples: int | None = None,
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
        ranks = ranks_of(process_group).named("ShardedSoftmaxHead()")
        checked = partial(
            Options.of_new_head,
            num_classes=num_classes,
            width=in_features,
            margin=margin,
            bias=bool(bias),
            normalize_embeddings=normalize_embeddings,
            sample_rate=sample_rate,
            gradient_samples=gradient_samples,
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
        options, self.reduction = raise_on_all_ranks(ranks, checked), reduction
        drawn = int(torch.randint(2**62, (), device="cpu")) if seed is None else options.seed
        sampling = (DeviceSamplingState if fixed_batch else SamplingState)(
            ranks.allgather(drawn)[0]
        )
        self._start(
            options,
            ranks.named("a call of the head"),
            sampling,
            bool(fixed_batch),
            process_group is None,
        )
        require_same(ranks, self._state.shared_settings)
        checks.one_of("reduction", reduction, REDUCTIONS)

        def empty(*shape: int, dtype: str = "float32") -> Tensor:
            return torch.empty(shape, dtype=getattr(torch, dtype), device=device)

        # See `shrink_meta_parameters`.
        rows = options.num_classes if empty(0).is_meta else len(self._state.classes)
        weight = empty(rows, *options.class_shape, dtype=options.weight_dtype)
        self.register_parameter("weight", torch.nn.Parameter(weight))
        self.register_parameter("bias", torch.nn.Parameter(empty(rows)) if bias else None)
        self.register_buffer("class_range", empty(2).long())
        self.register_buffer("norm_statistics", None)
        if state := options.margin_state:
            self.register_buffer(state.name, empty(len(state.initial)))
        self._state.adopt_parameters()
        if not weight.is_meta:
            self.reset_parameters()

    def _start(self, *arguments: Any) -> None:
        """With `HeadState`'s arguments. A copy has no engine, optimizer or past calls."""
        self._state = HeadState(self, *arguments)
        self._caller = Caller(self._state)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        state, options = self._state, self._options
        (shard,) = state.matrix().shards
        empty = _pinned_array if shard.weight.is_cuda else None
        width = math.prod(options.class_shape)
        fill(
            shard, shard.weight, random_rows(state.sampling.seed, shard.classes, width, empty=empty)
        )
        self.class_range.copy_(torch.tensor([shard.classes.start, shard.classes.stop]))
        if self.bias is not None:
            self.bias.zero_()
        if running := options.margin_state:
            self.get_buffer(running.name).copy_(torch.tensor(running.initial))
        state.lost_margin = None
        state.note_step()

    def _assign(self, options: Options) -> None:
        if self._state.in_users_graph and options != self._options:
            warnings.warn(
                "a CUDA graph keeps the head's old arguments: capture it again", stacklevel=4
            )
        self._state.options = options

    @property
    def _options(self) -> Options:
        return self._state.options

    @property
    def _fixed_batch(self) -> bool:
        return self._state.fixed_batch

    @property
    def _process_group(self) -> dist.ProcessGroup | None:
        return getattr(self._state.ranks, "group", None)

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
        loss = self._caller.call(embeddings, labels, reduction)
        return loss.reshape(embeddings.shape[:-1]) if reduction == "none" else loss

    @torch.compiler.disable
    def scores(self, embeddings: Tensor, labels: Tensor) -> RowScores:
        """What a loss of your own needs for this rank's rows, without the margin.

        The labels are (...) or (..., K). As with `reduction="none"`, the objective is the mean
        over the ranks of what each calls `backward` on.
        """
        table = self._caller.call(embeddings, labels, "none", for_scores=True)
        target, others, highest = table.split([table.shape[1] - 2, 1, 1], 1)
        if self.ignore_index is not None:
            # Unlike a factor of 0, this also stops a NaN that a loss makes of an ignored label.
            counted = labels.reshape(target.shape) != self.ignore_index
            target = target.where(counted, target.detach())
            others = others.where(counted.any(1, keepdim=True), others.detach())
        others, highest = (a.reshape(embeddings.shape[:-1]) for a in (others, highest.detach()))
        return RowScores(target.reshape(labels.shape), others, highest)

    @torch.compiler.disable
    def predict(
        self, embeddings: Tensor, k: int = 1, exclude: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The `k` best classes of each row and their logits, without the margin.

        `exclude` is (..., E) classes that a row may not get, padded with -1.
        """
        return ranking.best_classes(self._state, self._caller, embeddings, k, exclude)

    @torch.compiler.disable
    def label_rank(
        self, embeddings: Tensor, labels: Tensor, exclude: Tensor | None = None
    ) -> Tensor:
        """How many other classes, those in `exclude` aside, score higher than each row's label."""
        return ranking.label_ranks(self._state, self._caller, embeddings, labels, exclude)

    def get_weight(self) -> np.ndarray:
        """The whole (C, D) matrix, or (C, K, D) with sub-centres, on the host."""
        return self._state.matrix("head.get_weight").get("weight")

    def set_weight(self, weight: Any) -> None:
        self._state.matrix("head.set_weight").set("weight", _on_host(weight))
        self._state.lost_margin = None
        self._state.note_step()

    def get_bias(self) -> np.ndarray:
        return self._state.matrix("head.get_bias").get("bias")

    def set_bias(self, bias: Any) -> None:
        self._state.matrix("head.set_bias").set("bias", _on_host(bias))
        self._state.note_step()

    def save(self, directory: PathLike) -> None:
        """Write a checkpoint that loads on any shard count, in either framework."""
        self._state.matrix("head.save").save(directory)

    def load(self, directory: PathLike, *, allow_fewer_classes: bool = False) -> None:
        """With `allow_fewer_classes`, a smaller head's checkpoint fills the first classes."""
        matrix = self._state.matrix("head.load")
        self._state.lost_margin = matrix.load(directory, allow_fewer_classes)
        self._state.note_step()

    def extra_repr(self) -> str:
        return f"{self.num_classes}, {self.in_features}, margin={self._options.margin}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias"):
            refuse_replacement(value)
            value = self._fitted(name, value)
        elif name == "class_range" and self.class_range.is_meta:
            if self._state.lost_margin is None:
                state_dicts.check_margin(self._state, value)
            value = value.new_tensor([self._state.classes.start, self._state.classes.stop])
        super().__setattr__(name, value)
        if name in ("weight", "bias") and isinstance(value, torch.nn.Parameter):
            self._state.adopt_parameters()

    def _fitted(self, name: str, value: Any) -> Any:
        """`from_pretrained` makes a model on the meta device, and assigns it whole parameters."""
        loading = getattr(getattr(self, name, None), "is_meta", False)
        if not (loading and isinstance(value, torch.nn.Parameter)) or value.is_meta:
            return value
        if (rows := state_dicts.own_rows(self._state, value)) is value:
            return value
        fitted = torch.nn.Parameter(rows, value.requires_grad)
        vars(fitted).update(vars(value))
        return fitted

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if not keep_vars:
            state_dicts.mark(self._state, state, prefix)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        state_dicts.fit(self._state, state, prefix, metadata)
        self._state.shrink_meta_parameters()
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self._state.note_step()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Follow a parent to another device, but keep the types when it is cast."""

        def move_only(tensor: Tensor) -> Tensor:
            trial = fn(tensor.new_empty(0))
            return fn(tensor) if trial.dtype == tensor.dtype else tensor.to(trial.device)

        if self.weight.is_meta and not fn(self.weight.new_empty(0)).is_meta:
            self._state.shrink_meta_parameters()
        # The gradients go first, since an unstored one needs the weight where it was.
        gradients = [None if p.grad is None else move_only(p.grad) for p in self._state.parameters]
        self.zero_grad()
        super()._apply(move_only, recurse)
        for parameter, gradient in zip(self._state.parameters, gradients):
            parameter.grad = gradient
        self._state.adopt_parameters()
        return self

    def _attributes(self) -> dict[str, Any]:
        attributes = super().__getstate__()
        del attributes["_state"], attributes["_caller"]
        return attributes | {f"_{name}": getattr(self._state, name) for name in _STORED}

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedSoftmaxHead:
        twin, ledger = memo.setdefault(id(self), object.__new__(type(self))), self._state.ledger
        attributes = copy.deepcopy(self._attributes(), memo)
        twin.__setstate__(attributes | {"_name": ledger and ledger.child_name(is_copy=True)})
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A pickle of a sharded head holds a whole one, on the host."""
        if not self._state.sharded:
            return self._attributes()
        whole = {name: array.to("cpu", copy=True) for name, array in self.state_dict().items()}
        parameters = {
            name: None if own is None else torch.nn.Parameter(whole[name], own.requires_grad)
            for name, own in self._parameters.items()
        }
        buffers = {name: whole.get(name) for name in self._buffers}
        changes = {"_parameters": parameters, "_buffers": buffers, "_ranks": OneRank()}
        return self._attributes() | changes | {"_follows_default_group": True}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        attributes = migrations.pickled_head(attributes)
        stored = [attributes.pop(f"_{name}", None) for name in (*_STORED, "name")]
        super().__setstate__(attributes)
        self._start(*stored)
        self._state.adopt_parameters()


def _pinned_array(shape: tuple[int, ...]) -> np.ndarray:
    """Host memory that a GPU reads by itself, which leaves the cores to other work."""
    return torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=True).numpy()


def _on_host(value: Any) -> Any:
    return value.detach().float().cpu().numpy() if isinstance(value, Tensor) else value
