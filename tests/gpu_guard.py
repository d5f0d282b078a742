"""Fails on CPU contexts what would fail on MXNet's GPU contexts."""

import ctypes
import functools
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
_INVOKE = mx.nd.register._imperative_invoke


@functools.cache
def _operator_name(handle):
    name = ctypes.c_char_p()
    mx.base._LIB.MXSymbolGetAtomicSymbolName(ctypes.c_void_p(handle), ctypes.byref(name))
    return name.value.decode()


def check_has_gpu_version(name):
    assert not _CPU_ONLY.fullmatch(name), f"{name} has no GPU version"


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
