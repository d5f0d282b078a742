"""CUDA graphs for the CPU: a replay repeats the captured operators, on the same memory."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mpsoftmax.engines import tensor_ops
from mpsoftmax.run import compiled
from mpsoftmax.run import graphs as trunk_graphs
from mpsoftmax.torch.step import device_checks, graphs


class Recorder(TorchDispatchMode):
    graph = None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if Recorder.graph is not None:
            Recorder.graph.note_writes(func, args, kwargs or {})
        result = func(*args, **(kwargs or {}))
        if Recorder.graph is not None and not func.is_view:
            call = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, result))
            Recorder.graph.calls.append((func, *call))
        return result


class Graph:
    def capture_begin(self, pool, capture_error_mode):
        assert Recorder.graph is None
        Recorder.graph, self.calls, self._overwritten = self, [], []

    def note_writes(self, func, args, kwargs):
        arguments = func._schema.arguments
        values = dict(zip([argument.name for argument in arguments], args)) | kwargs
        for argument in arguments:
            if argument.alias_info and argument.alias_info.is_write:
                written = tree_leaves(values.get(argument.name, []))
                self._overwritten += [(a.data, a.clone()) for a in written if a is not None]

    def capture_end(self):
        """A real capture runs nothing."""
        assert Recorder.graph is self
        Recorder.graph = None
        while self._overwritten:
            array, values = self._overwritten.pop()
            array.data.copy_(values)

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def replay(self):
        for func, args, kwargs, results in self.calls:
            assert func.namespace != "c10d", "a collective was captured"
            for old, new in zip(tree_leaves(results), tree_leaves(func(*args, **kwargs))):
                if isinstance(old, torch.Tensor):
                    old.data.copy_(new)


@contextmanager
def _stream(device, multiplies=True):
    with Recorder():
        yield


def install(assign=setattr):
    """Blocks stay as they are, since Dynamo does not run under the recorder."""
    assign(compiled, "can_capture", lambda device: True)
    assign(torch, "compile", lambda block, **options: block)
    _install_graphs(assign)


def install_for_heads(assign=setattr):
    """A head on the native engine then replays its steps, and checks labels late, as on a GPU."""
    assign(graphs, "can_capture", lambda device: True)
    assign(device_checks, "reading_waits", lambda tensor: True)
    assign(tensor_ops, "shapes_are_free", lambda tensor: False)
    _install_graphs(assign)


def _install_graphs(assign):
    assign(torch.cuda, "CUDAGraph", Graph)
    assign(graphs, "capture_stream", _stream)
    assign(trunk_graphs, "capture_stream", _stream)
    for name in ("synchronize", "graph_pool_handle"):
        assign(torch.cuda, name, lambda *arguments: None)
