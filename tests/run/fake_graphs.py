"""CUDA graphs for the CPU: a replay repeats the captured operators, on the same memory."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mpsoftmax.run import compiled


class Recorder(TorchDispatchMode):
    graph = None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if Recorder.graph is not None and not func.is_view:
            call = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
            Recorder.graph.calls.append((func, *call))
        return result


class Graph:
    def capture_begin(self, pool, capture_error_mode):
        assert Recorder.graph is None
        Recorder.graph, self.calls = self, []

    def capture_end(self):
        assert Recorder.graph is self
        Recorder.graph = None

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def replay(self):
        for func, args, kwargs, results in self.calls:
            assert func.namespace != "c10d", "a collective was captured"
            for old, new in zip(tree_leaves(results), tree_leaves(func(*args, **kwargs))):
                if isinstance(old, torch.Tensor):
                    old.data.copy_(new)


@contextmanager
def _stream(stream):
    with Recorder():
        yield


def install(assign=setattr):
    """Blocks stay as they are, since Dynamo does not run under the recorder."""
    assign(compiled, "can_capture", lambda device: True)
    assign(torch, "compile", lambda block, **options: block)
    assign(torch.cuda, "CUDAGraph", Graph)
    assign(torch.cuda, "stream", _stream)
    for name in ("Stream", "synchronize", "graph_pool_handle"):
        assign(torch.cuda, name, lambda *arguments: None)
