"""Runs the CUDA engine on CPU contexts: the same kernel source, compiled by the C++ compiler."""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from mpsoftmax.engines.cuda import launch
from mpsoftmax.gluon.compat import mx

HEADER = Path(__file__).with_name("emulation.h")
DTYPES = {"float": "float32", "__half": "float16", "int": "int32", "int64_t": "int64"}
_DOT = mx.nd.dot


class Module:
    """Stands in for `mx.rtc.CudaModule`."""

    def __init__(self, source, options=()):
        self.source = source.replace(launch._read("half.cuh"), "")

    def get_kernel(self, name, signature):
        return Kernel(self.source, name, signature)


class Kernel:
    def __init__(self, source, name, signature):
        self.parameters = re.findall(r"(const )?(\w+)(\*?) \w+", signature)
        arguments = ", ".join(
            f"{'' if pointer else '*'}({c_type}*)given[{number}]"
            for number, (_, c_type, pointer) in enumerate(self.parameters)
        )
        source += f"""
            static void** given;
            extern "C" void run(unsigned blocks, unsigned threads, void** arguments) {{
                given = arguments;
                emulation::launch(blocks, threads, [] {{ {name}({arguments}); }});
            }}"""
        # A GPU faults on a misaligned load, which a CPU would let pass.
        flags = ["-shared", "-fPIC", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
        flags += ["-D_GLIBCXX_INCLUDE_NEXT_C_HEADERS"]  # C's math.h compiles far sooner
        with tempfile.TemporaryDirectory() as folder:
            library = f"{folder}/{name}.so"
            command = ["c++", *flags, "-include", HEADER, "-x", "c++", "-", "-o", library]
            subprocess.run(command, input=source, text=True, check=True)
            self.library = ctypes.CDLL(library)

    def launch(self, arguments, ctx, grid, block):
        assert grid[0] > 0 and block[0] in range(32, 1025, 32)
        copies = [
            _guarded(argument, ctx, DTYPES[c_type])
            if pointer
            else np.array(argument, DTYPES[c_type])
            for argument, (_, c_type, pointer) in zip(arguments, self.parameters, strict=True)
        ]
        addresses = (ctypes.c_void_p * len(copies))(*(copy.ctypes.data for copy in copies))
        self.library.run(grid[0], block[0], addresses)
        for argument, copy, (const, _, pointer) in zip(arguments, copies, self.parameters):
            if pointer and not const:
                assert sum(other is argument for other in arguments) == 1, "MXNet would hang"
                argument[:] = copy.reshape(argument.shape)
                copy.view(np.uint8)[:] = 255
                assert (copy.base == 255).all(), "the kernel wrote outside an array"


def _guarded(array, ctx, dtype):
    """An aligned copy between bytes that read as NaN or -1."""
    assert array.context == ctx and array.dtype == np.dtype(dtype)
    values = array.asnumpy().ravel()
    room = np.full(values.nbytes + 4096, 255, np.uint8)
    start = 2048 - room.ctypes.data % 256
    copy = room[start : start + values.nbytes].view(dtype)
    copy[:] = values
    return copy


def dot(a, b, *, out=None, **flags):
    """As on a GPU, where float16 is summed in float32 and rounded once."""
    product = _DOT(a.astype("float32"), b.astype("float32"), **flags).astype(a.dtype)
    return product if out is None else product.copyto(out)


def install(monkeypatch):
    """Makes `engine="cuda"` work on CPU contexts. `"auto"` would choose it too."""
    monkeypatch.setattr(mx.rtc, "CudaModule", Module)
    monkeypatch.setattr(mx.nd, "dot", dot)
    monkeypatch.setattr("mpsoftmax.gluon.engine_choice._is_present_gpu", lambda _: True)
