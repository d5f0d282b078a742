"""What the head needs of PyTorch that has no public or no local way. A test pins each of them.

The Triton engine's copy of the weight has two more such calls, in `operand_copy.py`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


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
