"""Fails on CPU contexts what would fail on MXNet's GPU contexts."""

import ctypes
import functools
import math
import re

from mpsoftmax.gluon.compat import mx

# MXNet 1.9.1's operators that no .cu file of its source registers. Left out: its NumPy operators,
# which the package does not use, the control flow and copies that need no kernel, and the image
# decoders, which work on the host whatever the device.
_CPU_ONLY = re.compile(
    r"_contrib_(BatchNormWithReLU|RROIAlign|calibrate_entropy|dgl_.*|edge_id|getnnz|quantize_asym)"
    r"|_contrib_quantized_(act|batch_norm|concat|elemwise_.*|embedding|rnn)"
    r"|_image_(adjust_lighting|flip_.*|random_.*)|_sample_unique_zipfian"
    r"|_sg_mkldnn_.*|khatri_rao"
)
# A GPU kernel steps through an array up to 2^24 elements at a time, counting in an int32.
ELEMENT_LIMIT = 2**31 - 2**24
# These count 28 bytes of workspace for each element in an int32. This size has run on a GPU.
_SORTS, SORT_LIMIT = {"topk", "sort", "argsort"}, 74_000 * 1024
# These are mshadow expressions, which count a row of 64 or more up to the next multiple of 32.
_PADDING = {"Concat", "stack", "SliceChannel", "L2Normalization"}
_INVOKE = mx.nd.register._imperative_invoke


@functools.cache
def _operator_name(handle):
    name = ctypes.c_char_p()
    mx.base._LIB.MXSymbolGetAtomicSymbolName(ctypes.c_void_p(handle), ctypes.byref(name))
    return name.value.decode()


def check_has_gpu_version(name):
    assert not _CPU_ONLY.fullmatch(name), f"{name} has no GPU version"


def check_size(name, shape):
    size, limit = math.prod(shape), SORT_LIMIT if name in _SORTS else ELEMENT_LIMIT
    if name in _PADDING and shape and shape[-1] >= 64:
        size += math.prod(shape[:-1]) * (-shape[-1] % 32)
    assert size <= limit, f"{name} on a GPU cannot take the shape {shape}"


def install(monkeypatch):
    """Returns a list, which gets the name and the context of each operator that runs."""
    ran = []

    def invoke(handle, inputs, keys, values, out, *rest):
        name = _operator_name(handle)
        outputs = [] if out is None else list(out) if isinstance(out, list | tuple) else [out]
        contexts = {array.context for array in [*inputs, *outputs]}
        if name != "_copyto":
            assert len(contexts) <= 1, f"{name} mixes contexts: {contexts}"
            check_has_gpu_version(name)
            for array in [*inputs, *outputs]:
                check_size(name, array.shape)
        result = _INVOKE(handle, inputs, keys, values, out, *rest)
        results = result if isinstance(result, list | tuple) else [result]
        ran.append((name, [*results, *inputs][0].context))
        return result

    monkeypatch.setattr(mx.nd.register, "_imperative_invoke", invoke)
    return ran
