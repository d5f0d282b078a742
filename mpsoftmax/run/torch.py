"""The training step in PyTorch: a process for each device, with a trunk and a shard."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import get_total_norm

from mpsoftmax.run.compiled import CompiledTrunk
from mpsoftmax.run.config import RunConfig
from mpsoftmax.run.devices import Devices
from mpsoftmax.run.job import Outcome
from mpsoftmax.run.state import TrunkState, step_seed
from mpsoftmax.torch import (
    ShardAdamW,
    ShardSGD,
    StepGuard,
    clip_grad_norm_,
    load_optimizer,
    save_optimizer,
)
from mpsoftmax.torch.saving.optimizers import to_host
from mpsoftmax.torch.state import heads

# Each rank keeps its own running statistics. PyTorch 2.13 renamed the switch.
_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_OWN_BUFFERS: Any = {"forward_sync_buffers" if _RENAMED else "broadcast_buffers": False}
_TRUNK_OPTIMIZERS = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}
_HEAD_OPTIMIZERS = {"sgd": ShardSGD, "adamw": ShardAdamW}


def _precision(asked: str, on_gpu: bool) -> str:
    if asked != "mixed":
        return asked
    if not on_gpu:
        return "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


class TorchLearner:
    """A subclass builds its trunk and head on `device`, calls `train`, and supplies `loss`."""

    clips_head = False

    def __init__(self, config: RunConfig, devices: Devices) -> None:
        self._config, self._devices = config, devices
        self.precision = _precision(config.precision, devices.on_gpu)
        self.device = torch.device(f"cuda:{devices.local_rank}" if devices.on_gpu else "cpu")
        # Recurrent state, with this process's rows of the batch on axis 0.
        self.carried: dict[str, Tensor] = {}
        self._steps, self._rehearses = 0, False
        # In a step that is logged: by name, what gives each figure once the step is done.
        self.figures: dict[str, Callable[[], float]] | None = None
        torch.backends.cudnn.benchmark = not config.deterministic
        torch.backends.cudnn.deterministic = config.deterministic

    def train(
        self,
        trunk: Any,
        head: Any,
        dropout: bool = False,
        foreign: bool = False,
        whole: bool = False,
    ) -> None:
        """A `foreign` trunk is the user's own, so a step may leave some of its parameters out.

        With `compile`, one of ours that has `compile_blocks` becomes a `CompiledTrunk`. Any other
        is compiled whole, and so is that one if `whole`.
        """
        self.trunk, self.head, self._dropout, config = trunk, head, dropout, self._config
        by_blocks = config.compile and not (foreign or whole) and hasattr(trunk, "compile_blocks")
        forward = CompiledTrunk(trunk, config.deterministic) if by_blocks else trunk
        self._no_sync: Any = nullcontext
        if self._devices.world_size > 1:
            forward = DistributedDataParallel(
                forward,
                gradient_as_bucket_view=True,
                find_unused_parameters=foreign,
                **_OWN_BUFFERS,
            )
            self._no_sync = forward.no_sync
        at_once = config.compile and not by_blocks
        self.forward = torch.compile(forward, dynamic=False) if at_once else forward

        settings: Any = {"lr": config.lr, "weight_decay": config.weight_decay}
        if config.optimizer == "sgd":
            settings["momentum"] = config.momentum
        self._trained = [p for p in trunk.parameters() if p.requires_grad]
        self._optimizers = {
            "trunk_optimizer": _TRUNK_OPTIMIZERS[config.optimizer](
                self._trained, fused=True, **settings
            ),
            "head_optimizer": self.head_optimizer(**settings),
        }
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "float16")
        self._guard = StepGuard(
            [trunk, head], self._optimizers.values(), scaler=self._scaler, clip=self._clip
        )

    def head_optimizer(self, **settings: Any) -> torch.optim.Optimizer:
        return _HEAD_OPTIMIZERS[self._config.optimizer](self.head, **settings)

    def loss(self, batch: Any) -> Tensor:
        """The batch's mean loss, through `forward` and `head`. Autocast is on."""
        raise NotImplementedError

    def upload(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        if self.device.type == "cpu":
            return tensor
        # NumPy copies on this thread. PyTorch's threads would compete with the loader's workers.
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        np.copyto(pinned.numpy(), array)
        return pinned.to(self.device, non_blocking=True)

    def step(self, batches: Sequence[Any], lr: float) -> Callable[[], Outcome]:
        if self._rehearses:
            self._rehearse(batches)
        if self._dropout:
            seed = step_seed(self._config.seed, self._steps, self._devices.rank)
            torch.default_generator.manual_seed(seed)
            if self._devices.on_gpu:
                torch.cuda.manual_seed(seed)
        for optimizer, rate in zip(self._optimizers.values(), self._config.rates(self._steps, lr)):
            optimizer.param_groups[0]["lr"] = rate
        self._steps += 1
        self.figures = {} if self._config.logs(self._steps) else None
        self._guard.step(lambda: self._passes(batches))
        self.carried = {name: t.detach().nan_to_num(0, 0, 0) for name, t in self.carried.items()}
        verdict, figures = self._guard._verdict, self.figures or {}
        assert verdict is not None
        return lambda: Outcome(
            verdict.loss, verdict.cause, {name: read() for name, read in figures.items()}
        )

    def _passes(self, batches: Sequence[Any]) -> Tensor:
        dtype, losses = getattr(torch, self.precision), []
        for position, batch in enumerate(batches, 1):
            with self._no_sync() if position < len(batches) else nullcontext():
                with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
                    loss = self.loss(batch) / len(batches)
                # Handing the pass to autograd's own thread can take a millisecond.
                with torch.autograd.set_multithreading_enabled(False):
                    self._scaler.scale(loss).backward()
            losses.append(loss.detach())
        return sum(losses[1:], losses[0])

    def _clip(self) -> None:
        bound = self._config.clip_norm
        if bound is None and self.figures is None:
            return
        if bound is None:
            norm = get_total_norm([p.grad for p in self._trained if p.grad is not None])
        elif self.clips_head:
            norm = clip_grad_norm_([self.trunk, self.head], bound)
        else:
            norm = torch.nn.utils.clip_grad_norm_(self._trained, bound)
        if self.figures is not None:
            self.figures["gradient_norm"] = norm.item

    def _rehearse(self, batches: Sequence[Any]) -> None:
        """DDP regroups the gradients after its first pass, which changes the order of its sums.

        So a resumed run begins with a step that the guard throws away.
        """
        scaler, calls = self._scaler.state_dict(), heads[self.head].sampling.calls
        carried = {name: tensor.clone() for name, tensor in self.carried.items()}
        self._guard.step(lambda: self._passes(batches) * math.nan)
        self._scaler.load_state_dict(scaler)
        heads[self.head].sampling.calls, self.carried, self._rehearses = calls, carried, False

    def save(self, directory: Path) -> None:
        self.head.save(directory / "head")
        for name, optimizer in self._optimizers.items():
            save_optimizer([self.trunk, self.head], optimizer, directory / name)
        self._state().save(directory, self._devices.team)

    @torch.no_grad()
    def load(self, directory: Path) -> None:
        state = self._state().loaded(directory, self._devices.team)
        self.head.load(directory / "head")
        for name, optimizer in self._optimizers.items():
            load_optimizer([self.trunk, self.head], optimizer, directory / name)
        tensors = [*self.trunk.parameters(), *self.trunk.buffers()]
        for tensor, array in zip(tensors, [*state.weights.values(), *state.statistics[0]]):
            tensor.copy_(torch.from_numpy(array))
        for name, array in state.carried.items():
            self.carried[name] = torch.from_numpy(array).to(self.carried[name])
        if state.values["scaler"]:
            self._scaler.load_state_dict(state.values["scaler"])
        self._steps, self._rehearses = state.values["steps"], self._devices.world_size > 1

    def _state(self) -> TrunkState:
        return TrunkState(
            {name: to_host(weight) for name, weight in self.trunk.named_parameters()},
            [[to_host(buffer) for buffer in self.trunk.buffers()]],
            {name: to_host(tensor.float()) for name, tensor in self.carried.items()},
            {"steps": self._steps, "scaler": self._scaler.state_dict()},
        )
