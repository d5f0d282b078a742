"""What `compile` makes of a trunk that launches the same kernels in every pass."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mpsoftmax.run.graphs import TrunkGraphs
from mpsoftmax.torch.step.graphs import can_capture

# Dynamo counts each kind of block as a recompilation of one function, and by default allows 8.
_MAX_KINDS_OF_BLOCKS = 128


class CompiledTrunk(nn.Module):
    """Compiles a trunk block by block and, on a GPU, replays its passes as CUDA graphs.

    Equal blocks share their code, so a deep trunk compiles as quickly as a shallow one. The trunk
    has a method `compile_blocks(compiler)`, which passes each of its blocks through `compiler`.
    """

    def __init__(self, trunk: Any, deterministic: bool) -> None:
        super().__init__()
        self.trunk = trunk
        self._graphs: TrunkGraphs | None = None
        # Inductor otherwise picks the order of its sums by timing. Early versions always do.
        repeatable = deterministic and "deterministic" in torch._inductor.list_options()
        options: Any = {"deterministic": True} if repeatable else None
        trunk.compile_blocks(partial(torch.compile, dynamic=False, options=options))

    def forward(self, inputs: Tensor) -> Tensor:
        if self._graphs is None and can_capture(inputs.device):
            with _compiling_blocks():
                self._graphs = TrunkGraphs(self.trunk, inputs)
        if self._graphs is not None and self._graphs.takes(inputs):
            return self._graphs(inputs)
        with _compiling_blocks():
            return self.trunk(inputs)


def _compiling_blocks() -> AbstractContextManager[None]:
    """Under DDP, Dynamo would split each block once more."""
    return torch._dynamo.config.patch(recompile_limit=_MAX_KINDS_OF_BLOCKS, optimize_ddp=False)
