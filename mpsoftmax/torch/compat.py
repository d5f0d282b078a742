"""What the head needs of PyTorch that has no public or no local way. A test pins each of them.

The Triton engine's copy of the weight has two more such calls, in `engines/operand_copy.py`.
"""

from __future__ import annotations

import sys
import traceback
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

# Where `torch.distributed.checkpoint` copies a state dict, and where it compares its shapes.
CHECKPOINT_MODULES = ("torch.distributed.checkpoint.", "torch.distributed._state_dict_utils.")
LOAD_PLANNER = "torch.distributed.checkpoint.default_planner."
GET_STATE_DICT = "torch.distributed.checkpoint.state_dict"

without_subclasses = torch._C.DisableTorchFunctionSubclass


def caller() -> str:
    """`module.function` of the code that called the function which asks.

    It stands in for hooks that PyTorch lacks, where other callers must see a plain tensor.
    """
    frame = sys._getframe(1).f_back
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" if frame else ""


def inside(module: str) -> bool:
    """Whether a function of this module has led to the present call."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == module for frame, _ in frames)


def takes_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """A class that wraps another optimizer often skips its base's `__init__`."""
    return "_optimizer_state_dict_post_hooks" in vars(optimizer)


def is_dtensor(tensor: Tensor) -> bool:
    """Without importing the class, which is slow."""
    return hasattr(tensor, "device_mesh")


def ignored_by_ddp(model: torch.nn.Module) -> set[str]:
    return set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def make_ddp_ignore(model: torch.nn.Module, names: list[str]) -> None:
    # `torch.compile(model)` shows DDP this list too, and its names have a prefix.
    compiled = [f"_orig_mod.{name}" for name in names]
    everything = sorted(ignored_by_ddp(model).union(names, compiled))
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        model, everything
    )


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def store_of(group: dist.ProcessGroup) -> dist.Store:
    """PyTorch 2.8 has no `group.get_group_store`."""
    return dist.distributed_c10d._get_process_group_store(group)


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    """What the user gave to `init_process_group` or `new_group`."""
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", dist.default_pg_timeout)


def after_every_optimizer_step(method: Callable[[torch.optim.Optimizer], None]) -> None:
    """Call `method` while its object lives. A head cannot know who else holds its weight."""
    weak = weakref.WeakMethod(method)

    def hook(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if (alive := weak()) is not None:
            alive(optimizer)

    handle = register_optimizer_step_post_hook(hook)
    weakref.finalize(method.__self__, handle.remove)  # type: ignore[attr-defined]
