"""A trunk's forward and backward passes as CUDA graphs, which launch their kernels all at once.

The graphs hold no collective. To autograd, and so to DDP, they are a few ordinary nodes.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mpsoftmax.torch.step.graphs import Recording, capture_stream

# The backward pass is cut into about so many graphs. DDP averages the gradients of one while the
# next one runs.
BACKWARD_PARTS = 8
_WARM_UP_PASSES = 2


class _Part(NamedTuple):
    """One graph of the backward pass, and the gradients that it writes, by parameter name."""

    graph: torch.cuda.CUDAGraph
    gradients: dict[str, Tensor]


class TrunkGraphs:
    """Stands for `trunk` in training, for inputs like `example` and under the present autocast.

    The trunk must launch the same kernels in every pass, and its tensors must change only in
    place. Each call's backward pass must come before the next call. Capturing leaves the trunk
    and the random numbers as they were.
    """

    def __init__(self, trunk: nn.Module, example: Tensor) -> None:
        self._trained = {name: p for name, p in trunk.named_parameters() if p.requires_grad}
        self._input, self._parts = example.clone(), list[_Part]()
        # These share the parameters' memory, but not their gradients or DDP's hooks.
        twins: dict[str, Tensor] = {
            name: nn.Parameter(p.detach()) for name, p in self._trained.items()
        }
        kind = example.device.type

        def forward() -> Tensor:
            # A graph that read autocast's cached copies of the weights would never see an update.
            with torch.autocast(kind, enabled=torch.is_autocast_enabled(kind), cache_enabled=False):
                return torch.func.functional_call(trunk, twins, self._input)

        # A capture must begin and end on one thread, so the backward pass stays on this one.
        one_thread = torch.autograd.set_multithreading_enabled(False)
        with one_thread, _leaving_no_trace(trunk, example.device):
            torch.cuda.synchronize(example.device)
            with capture_stream(example.device):
                for _ in range(_WARM_UP_PASSES):
                    self._warm_up(forward(), twins)
            self._capture(forward, twins)
            torch.cuda.synchronize(example.device)

    def _warm_up(self, output: Tensor, twins: dict[str, Tensor]) -> None:
        self._grad_output = torch.randn_like(output)
        self._backward(output)
        for twin in twins.values():
            twin.grad = None

    def _backward(self, output: Tensor) -> None:
        with torch.autocast(output.device.type, enabled=False):
            output.backward(self._grad_output)

    def _capture(self, forward: Callable[[], Tensor], twins: dict[str, Tensor]) -> None:
        part_size = sum(twin.numel() for twin in twins.values()) / BACKWARD_PARTS
        recording = Recording()

        def next_part() -> None:
            recording.end_graph()
            self._parts.append(_Part(recording.begin_graph(), {}))

        def note_gradient(name: str, twin: Any) -> None:
            gradients = self._parts[-1].gradients
            gradients[name] = twin.grad
            if sum(gradient.numel() for gradient in gradients.values()) >= part_size:
                next_part()

        with warnings.catch_warnings(), recording.capture(self._input.device) as self._forward:
            # One kernel may finish the gradients of two parts.
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            output = forward()
            next_part()
            hooks = [
                twin.register_post_accumulate_grad_hook(partial(note_gradient, name))
                for name, twin in twins.items()
            ]
            self._backward(output)
        for hook in hooks:
            hook.remove()
        self._output = output.detach()

    def takes(self, inputs: Tensor) -> bool:
        return (inputs.shape, inputs.dtype) == (self._input.shape, self._input.dtype)

    def __call__(self, inputs: Tensor) -> Tensor:
        self._keep_earlier_gradients()
        self._input.copy_(inputs)
        self._forward.replay()
        output = self._output.clone()
        for part in reversed(self._parts):
            output = _PartNode.apply(part, output, *map(self._trained.get, part.gradients))
        output.register_hook(self._grad_output.copy_)
        return output

    def _keep_earlier_gradients(self) -> None:
        """Autograd adopts a graph's memory as `.grad`, which a step's next pass would overwrite."""
        for part in self._parts:
            for name, gradient in part.gradients.items():
                parameter = self._trained[name]
                if parameter.grad is not None and parameter.grad.is_set_to(gradient):
                    parameter.grad = gradient.clone()


class _PartNode(torch.autograd.Function):
    """Hands the trunk's output on, and on the way back replays a part of the backward pass."""

    @staticmethod
    def forward(ctx: Any, part: _Part, output: Tensor, *parameters: Tensor) -> Tensor:
        ctx.part = part
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        ctx.part.graph.replay()
        return None, grad_output, *(gradient.detach() for gradient in ctx.part.gradients.values())


@contextmanager
def _leaving_no_trace(trunk: nn.Module, device: torch.device) -> Iterator[None]:
    """A resumed run captures at another step than the first run did, and must equal it."""
    before = [buffer.clone() for buffer in trunk.buffers()]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
    for buffer, values in zip(trunk.buffers(), before, strict=True):
        buffer.copy_(values)
