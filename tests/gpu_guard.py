"""Fails on CPU contexts what would fail on MXNet's GPU contexts."""

import ctypes
import functools
from pathlib import Path

from mpsoftmax.gluon.compat import mx

GPU_OPERATORS = {
    name
    for line in Path(__file__).with_name("gpu_operators.txt").read_text().splitlines()
    if not line.startswith("#")
    for name in line.split()
}
_INVOKE = mx.nd.register._imperative_invoke


@functools.cache
def _operator_name(handle):
    name = ctypes.c_char_p()
    mx.base._LIB.MXSymbolGetAtomicSymbolName(ctypes.c_void_p(handle), ctypes.byref(name))
    return name.value.decode()


def check_has_gpu_version(name):
    with open("/tmp/ops_used.txt", "a") as f:
        if name not in GPU_OPERATORS:
            GPU_OPERATORS.add(name)
            print(name, file=f)
    assert name in GPU_OPERATORS, (
        f"{name} is not known to run on a GPU: if MXNet 1.9.1 has a GPU version, list it in "
        "tests/gpu_operators.txt"
    )


def install(monkeypatch):
    ran = []

    def invoke(handle, inputs, keys, values, out, *rest):
        name = _operator_name(handle)
        outputs = [] if out is None else list(out) if isinstance(out, list | tuple) else [out]
        contexts = {array.context for array in [*inputs, *outputs]}
        if name != "_copyto":
            assert len(contexts) <= 1, f"{name} mixes contexts: {contexts}"
            check_has_gpu_version(name)
        result = _INVOKE(handle, inputs, keys, values, out, *rest)
        results = result if isinstance(result, list | tuple) else [result]
        ran.append((name, [*results, *inputs][0].context))
        return result

    monkeypatch.setattr(mx.nd.register, "_imperative_invoke", invoke)
    return ran
