"""Imports MXNet 1.9.1, which is older than the NumPy beside it and brings no CUDA libraries."""

import ctypes
import importlib.metadata
import importlib.util
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

# What mxnet-cu112 links to, as (wheel, library), each after the ones that it needs.
_CUDA_LIBRARIES = (
    ("nvidia-cuda-runtime-cu11", "cuda_runtime/lib/libcudart.so.11.0"),
    ("nvidia-cuda-nvrtc-cu11", "cuda_nvrtc/lib/libnvrtc.so.11.2"),
    ("nvidia-nvtx-cu11", "nvtx/lib/libnvToolsExt.so.1"),
    ("nvidia-cublas-cu11", "cublas/lib/libcublasLt.so.11"),
    ("nvidia-cublas-cu11", "cublas/lib/libcublas.so.11"),
    ("nvidia-cufft-cu11", "cufft/lib/libcufft.so.10"),
    ("nvidia-curand-cu11", "curand/lib/libcurand.so.10"),
    ("nvidia-cusolver-cu11", "cusolver/lib/libcusolver.so.11"),
    ("nvidia-cudnn-cu11", "cudnn/lib/libcudnn.so.8"),
    ("nvidia-nccl-cu11", "nccl/lib/libnccl.so.2"),
)
# What every MXNet wheel expects of the system, and the Debian package that has it.
_SYSTEM_LIBRARIES = {"libgomp.so.1": "libgomp1", "libquadmath.so.0": "libquadmath0"}


def _financial_function(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError("NumPy's financial functions are now in the numpy-financial package")


def _restore_numpy_names() -> None:
    """Put back the names that MXNet reads and NumPy removed between 1.24 and 2.5."""
    present = vars(np)  # not hasattr, which warns about some of them
    removed = {
        "bool": bool,
        "PZERO": 0.0,
        "NZERO": -0.0,
        "NINF": -np.inf,
        "PINF": np.inf,
        "Inf": np.inf,
        "NAN": np.nan,
        "NaN": np.nan,
        "alltrue": np.all,
        "sometrue": np.any,
        "round_": np.round,
        "product": np.prod,
        "msort": lambda array: np.sort(array, axis=0),
        "in1d": lambda array, *args, **kwargs: np.isin(np.ravel(array), *args, **kwargs),
        "trapz": present.get("trapezoid"),
        **dict.fromkeys(("mirr", "npv", "pmt", "ppmt", "pv", "rate"), _financial_function),
    }
    for name, value in removed.items():
        present.setdefault(name, value)


def _installed(distribution: str) -> importlib.metadata.Distribution | None:
    return next(iter(importlib.metadata.distributions(name=distribution)), None)


def _preload_cuda_libraries() -> None:
    """Load the `cu112` extra's libraries, which lie where the dynamic linker does not look."""
    if _installed("mxnet-cu112") is None:
        return
    for name, library in _CUDA_LIBRARIES:
        wheel = _installed(name)
        if wheel is not None:  # otherwise a system CUDA toolkit may have it
            ctypes.CDLL(str(wheel.locate_file(Path("nvidia", library))))


def _explain(error: OSError) -> str:
    if "libcuda.so" in str(error):
        return (
            "this MXNet is built for GPUs, but no NVIDIA driver is installed (libcuda.so.1 was not "
            "found); install the driver, or use mpsoftmax's `cpu` extra in a new environment"
        )
    problem = f"MXNet could not load a library ({error})"
    if any(library in str(error) for library in _SYSTEM_LIBRARIES):
        return (
            f"{problem}; it needs the system's OpenMP and quadmath libraries "
            f"(on Debian or Ubuntu: apt install {' '.join(_SYSTEM_LIBRARIES.values())})"
        )
    if any(Path(library).name in str(error) for _, library in _CUDA_LIBRARIES):
        return f"{problem}; mpsoftmax's `cu112` extra installs the CUDA libraries"
    return problem


if importlib.util.find_spec("mxnet") is None:
    raise ModuleNotFoundError(
        "MXNet is not installed; install mpsoftmax with the `cpu` or `cu112` extra "
        '(in a checkout: pip install ".[cpu]"), or use mpsoftmax.torch',
        name="mxnet",
    )
_restore_numpy_names()
try:
    _preload_cuda_libraries()
    import mxnet as mx
except OSError as error:
    raise ImportError(_explain(error), name="mxnet") from error

__all__ = ["mx"]
