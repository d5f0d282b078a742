"""Which engine computes a Gluon head."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cache

from mpsoftmax.core.engine import FusedMargin
from mpsoftmax.core.options import Options
from mpsoftmax.engines.cuda.engine import fused_loss
from mpsoftmax.engines.cuda.launch import Launcher
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.ndarray_ops import NDArrayOps


def choose_engine(options: Options, contexts: Sequence[mx.Context]) -> str:
    """`"auto"` takes the CUDA engine wherever it can run."""
    if options.engine not in ("auto", "cuda"):
        return options.engine
    if others := [ctx for ctx in contexts if not _is_present_gpu(ctx)]:
        obstacle = f"it needs NVIDIA GPUs, and {others[0]} is not one that MXNet can use"
    elif failure := next(filter(None, map(_kernel_failure, contexts)), None):
        obstacle = f"its kernels could not be compiled or loaded ({failure})"
        if options.engine == "auto":
            _say_once(f"the head uses the native engine, not the faster 'cuda': {obstacle}")
    else:
        return "cuda"
    if options.engine == "cuda":
        raise ValueError(f"engine='cuda' cannot run here: {obstacle}; use engine='native'")
    return "native"


def _is_present_gpu(ctx: mx.Context) -> bool:
    return bool(ctx.device_type == "gpu" and ctx.device_id < mx.context.num_gpus())


@cache
def _kernel_failure(ctx: mx.Context) -> str | None:
    """Why a first kernel does not run: the driver may be older than the compiler, for one."""
    # A module can be loaded only once something has run on the device.
    reports = mx.nd.zeros((1, 1, 3), ctx)
    reports.wait_to_read()
    try:
        fused_loss(Launcher(NDArrayOps(ctx)), reports, FusedMargin(), 1.0)[0].wait_to_read()
    except mx.MXNetError as error:
        return str(error).strip().splitlines()[-1]
    return None


@cache
def _say_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
