"""Every private name of PyTorch and Lightning that the head needs. A test pins each."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.nn.modules.batchnorm import _NormBase
from torch.optim.optimizer import _foreach_supported_types as _foreach_parameters
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._foreach_utils import _foreach_supported_types as _foreach_gradients

T = TypeVar("T", bound=Tensor)
aten = torch.ops.aten

without_subclasses = torch._C.DisableTorchFunctionSubclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
flatten, unflatten = _flatten_dense_tensors, _unflatten_dense_tensors
foreach_norm, foreach_copy = torch._foreach_norm, torch._foreach_copy_
FOREACH_SCALING = (aten._foreach_mul_, aten._foreach_div_, aten._foreach_zero_)
UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_
# The base of BatchNorm and InstanceNorm.
Normalizer = _NormBase


def version(tensor: Tensor) -> int:
    """How often it and its views have been written to. One made in inference mode has no count."""
    return 0 if tensor.is_inference() else tensor._version


def watch_writes(tensor: Tensor) -> Callable[[Tensor], bool]:
    """The result says of this tensor, or of an alias, that nothing can have written to it since.

    The version misses writes through `.data` and by collectives. So the storage is also marked
    copy-on-write. Nothing shares it, so no copy is ever made, but PyTorch clears the mark whenever
    it hands out a pointer for writing.
    """
    seen, is_marked = version(tensor), torch._C._is_cow_tensor  # type: ignore[attr-defined]
    torch._lazy_clone(tensor)
    return lambda alias: is_marked(alias) and version(alias) == seen


def tensor_without_memory(kind: type[T], shape: Any, like: Tensor) -> T:
    return Tensor._make_wrapper_subclass(kind, shape, dtype=like.dtype, device=like.device)


def writes(op: Any) -> bool:
    return op._schema.is_mutable


def allow_foreach(kind: type[Tensor]) -> None:
    """Otherwise one tensor of this class would make an optimizer or a clip take its slow path."""
    _foreach_parameters.append(kind)
    _foreach_gradients.append(kind)


def metadata_of(state_dict: dict[str, Any]) -> dict[str, Any]:
    """What each module gets back when it loads, by its prefix."""
    return getattr(state_dict, "_metadata", {})


def takes_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """A class that wraps another optimizer often skips its base's `__init__`."""
    return "_optimizer_state_dict_post_hooks" in vars(optimizer)


def step_is_observed(optimizer: torch.optim.Optimizer, own_hooks: int) -> bool:
    """Whether a profiler or a hook would see it, beside our own global hooks."""
    hooks = len(_global_optimizer_pre_hooks) + len(_global_optimizer_post_hooks) - own_hooks
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(hooks or own) or torch.autograd._profiler_enabled()


def skips_on_device(optimizer: torch.optim.Optimizer) -> bool:
    """Whether its step takes `GradScaler`'s overflow flag."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def is_dtensor(tensor: Tensor) -> bool:
    """Without importing the class, which is slow."""
    return hasattr(tensor, "device_mesh")


def sparse_values(tensor: Tensor) -> Tensor:
    """Without coalescing it."""
    return tensor._values()


def ignored_by_ddp(model: torch.nn.Module) -> set[str]:
    return set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def make_ddp_ignore(model: torch.nn.Module, names: list[str]) -> None:
    # `torch.compile(model)` shows DDP this list too, and its names have a prefix.
    compiled = [f"_orig_mod.{name}" for name in names]
    everything = sorted(ignored_by_ddp(model).union(names, compiled))
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        model, everything
    )


def group_named(name: str) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def store_of(group: dist.ProcessGroup) -> dist.Store:
    """PyTorch 2.8 has no `group.get_group_store`."""
    return dist.distributed_c10d._get_process_group_store(group)


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    """What the user gave to `init_process_group` or `new_group`."""
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", dist.default_pg_timeout)


def collectives_issued() -> dict[str, int]:
    """By the name of each group of this process."""
    groups: list[Any] = list(dist.distributed_c10d._world.pg_names)
    counts = {}
    for group in groups:
        with suppress(RuntimeError):  # Only gloo and NCCL count.
            counts[group.group_name] = group._get_sequence_number_for_group()
    return counts


def gloo_is_idle() -> bool:
    """Whether PyTorch's flight recorder is on, and has seen every gloo collective complete."""
    dump = getattr(torch._C._distributed_c10d, "_dump_fr_trace", None)
    # Its counters will not do: two threads set them, and the later one may have the older work.
    entries = pickle.loads(dump(True, False, False)).get("entries", []) if dump else []
    return bool(entries) and all(entry["retired"] for entry in entries)


def is_flattened_by_fsdp(tensor: Tensor) -> bool:
    """Whether it views a parameter of the older `FullyShardedDataParallel`."""
    return getattr(tensor._base, "_is_flat_param", False)


def lightning_optimizers(module: Any, given: Any, joined: Any) -> tuple[list[Any], list[Any]]:
    """The optimizers and schedulers in what `configure_optimizers` gave, as Lightning checks them.

    Those of the class `joined` do not count against its limit of one optimizer.
    """
    from lightning.pytorch.core import optimizer as parsing

    optimizers, schedulers, monitor = parsing._configure_optimizers(given)
    configs = parsing._configure_schedulers_automatic_opt(schedulers, monitor)
    others = [optimizer for optimizer in optimizers if not isinstance(optimizer, joined)]
    parsing._validate_multiple_optimizers_support(others, module)
    parsing._validate_optimizers_attached(optimizers, configs)
    parsing._validate_scheduler_api(configs, module)
    return optimizers, configs
