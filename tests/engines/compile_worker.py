"""Compiles the kernels that some steps launch for a card that is not here, and runs none of them.

Triton's interpreter accepts much that its compiler refuses. This prints each kernel's name and its
shared memory in bytes.

python -m tests.engines.compile_worker CAPABILITY
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from mpsoftmax.engines import choice
from mpsoftmax.engines.tensor_ops import TensorOps
from mpsoftmax.engines.triton import scan_tiles
from mpsoftmax.torch import (
    ArcFace,
    ShardAdamW,
    ShardedSoftmaxHead,
    ShardSGD,
    linear_cross_entropy,
    linear_log_probs,
)
from mpsoftmax.torch.linear_loss import chunks

DRAWS = {"gradient_samples": 2}
# For every card: one step for each tiling.
STEPS = [{}, {"compute_dtype": "float32"}, {"sub_centers": 2}, DRAWS | {"compute_dtype": "int8"}]
MORE_STEPS = [
    DRAWS | {"weight_dtype": "bfloat16", "optimizer": ShardAdamW},
    DRAWS | {"margin": None, "bias": True, "softcap": 30, "labels": 3},
]


class AbsentCard:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def only_compile(capability, names=None):
    """From here on a launch compiles its kernel, if it has one of these names."""
    run, empty = JITFunction.run, TensorOps.empty

    def compile_kernel(kernel, *arguments, warmup, **options):
        if names is None or kernel.__name__ in names:
            shared = run(kernel, *arguments, warmup=True, **options).metadata.shared
            print(kernel.__name__, shared)

    triton.runtime.driver.set_active(AbsentCard(capability))
    JITFunction.run, choice.triton_obstacle = compile_kernel, lambda device: None
    torch.cuda.get_device_capability = lambda _: divmod(capability, 10)
    hopper = scan_tiles.has_hopper_features(torch.device("cuda"))
    scan_tiles.has_hopper_features = lambda _: hopper
    # What no kernel has written must still do as an index.
    TensorOps.empty = lambda *arguments: empty(*arguments).zero_()
    torch.empty_like, torch.Tensor.new_empty = torch.zeros_like, torch.Tensor.new_zeros


def step(optimizer=ShardSGD, labels=1, **options):
    """Two, since the second finds the operand that the first has left."""
    options = {"margin": ArcFace(), "compute_dtype": "bfloat16"} | options
    head = ShardedSoftmaxHead(256, 512, engine="triton", **options)
    trainer = optimizer(head, lr=0.1)
    for _ in range(2):
        x, y = torch.ones(16, 512, requires_grad=True), torch.zeros(16, labels).long()
        (head(x, y) if labels == 1 else head.scores(x, y).others.sum()).backward()
        trainer.step()


def linear_step(everything):
    chunks.engine_name = lambda *_: "triton"
    x, weight = (torch.ones(rows, 2048).bfloat16().requires_grad_() for rows in (16, 2048))
    arguments = (x, weight, torch.zeros(16).long())
    options = {"linear_bias": torch.zeros(2048, requires_grad=True), "softcap": 30}
    linear_log_probs(*arguments, **options).entropy.sum().backward()
    if everything:
        linear_cross_entropy(*arguments, **options, **DRAWS).backward()


if __name__ == "__main__":
    everything = sys.argv[1] == "90"
    products = ("_exponentials", "_candidates", "_chunk_logits")
    only_compile(int(sys.argv[1]), None if everything else products)
    linear_step(everything)
    for arguments in STEPS + MORE_STEPS * everything:
        step(**arguments)
