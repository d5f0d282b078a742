"""Compiles the forward kernel for a card that is not here, and prints its shared memory in bytes.

python -m tests.engines.compile_worker CAPABILITY
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mpsoftmax.engines.triton import exponentials


def shared_bytes(capability, dtype, element, centers=1):
    torch.cuda.get_device_capability = lambda _: divmod(capability, 10)
    hopper = exponentials.has_hopper_features(torch.device("cuda"))
    tiling = exponentials.choose_tiling(dtype, hopper, centers)
    rows, classes, depth, warps, stages, descriptors, _ = tiling
    tiles = {"x": [rows, depth], "weight": [classes, depth], "out": [classes // 2, rows]}
    types = {
        **{
            name: f"tensordesc<{element}{tile}>" if descriptors else f"*{element}"
            for name, tile in tiles.items()
        },
        "arrays": exponentials._Arrays(*["*fp32"] * 6, "*i64", "*fp32", "fp32"),
        **dict.fromkeys(("batch", "count", "first_row", "out_stride"), "i32"),
        "K": "constexpr",
    }
    constants = {"K": exponentials._Constants(tiling, 512, 512, 0.0, 64, centers)}
    # Only aligned loads are pipelined, which is what takes shared memory.
    aligned = {(i,): [["tt.divisibility", 16]] for i, t in enumerate(types.values()) if "*" in t}
    source = ASTSource(exponentials._exponentials, types, constants, aligned)
    options = {"num_warps": warps, "num_stages": stages}
    return triton.compile(source, GPUTarget("cuda", capability, 32), options).metadata.shared


if __name__ == "__main__":
    for names in (("bfloat16", "bf16"), ("float32", "fp32"), ("bfloat16", "bf16", 2)):
        print(shared_bytes(int(sys.argv[1]), *names))
