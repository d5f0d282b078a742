"""Accelerate in real processes against the dense float64 model, and the two examples."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mpsoftmax.torch import ArcFace, clip_grad_norm_, keep_sharded, load_optimizer, save_optimizer
from tests.torch.ranks import join_group, my_rank, run_ranks
from tests.torch.wrapped import Dense, Model, my_batch

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"


def train(accelerator, model, optimizers, steps, clip):
    for step in steps:
        with accelerator.accumulate(model):
            accelerator.backward(model(*my_batch(step, 29)))
            if accelerator.sync_gradients:
                clip(model)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


def main(folder):
    from accelerate import Accelerator

    rank, size = my_rank(), 2
    early = [Model(margin=ArcFace(scale=8)) for _ in range(2)]
    launch = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({name: str(n) for name, n in launch.items()}, MASTER_ADDR="127.0.0.1")
    join_group()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    for deferred, model in enumerate(early):
        dense, optimizers = Dense(model), model.make_optimizers(deferred)
        ddp, *optimizers = accelerator.prepare(keep_sharded(model), *optimizers)
        assert isinstance(ddp, torch.nn.parallel.DistributedDataParallel)
        train(accelerator, ddp, optimizers, range(2), lambda m: clip_grad_norm_(m, 0.2))
        save_optimizer(model, optimizers[-1], folder)
        optimizers[-1].state.clear()
        load_optimizer(model, optimizers[-1], folder)
        train(
            accelerator,
            ddp,
            optimizers,
            range(2, 4),
            lambda m: accelerator.clip_grad_norm_(m.parameters(), 0.2),
        )
        dense.train(range(4), max_norm=0.2, accumulate=2).assert_equals(model)

        accelerator.save_state(folder / "state")
        accelerator.wait_for_everyone()
        train(accelerator, ddp, optimizers, range(8, 10), lambda m: None)
        accelerator.load_state(folder / "state")
        train(accelerator, ddp, optimizers, range(4, 6), lambda m: None)
        dense.train(range(4, 6), accumulate=2).assert_equals(model)
        accelerator.free_memory()


def test_accelerate(tmp_path):
    run_ranks(main, 2, joined=False, folder=tmp_path)


@pytest.mark.parametrize(
    ("launcher", "example", "written"),
    [
        ([], "train_lightning.py", "checkpoints/*.ckpt"),
        (
            [
                "-m",
                "torch.distributed.run",
                "--standalone",
                "--local-addr=127.0.0.1",
                "--nproc-per-node=2",
            ],
            "train_accelerate.py",
            "model.safetensors",
        ),
    ],
    ids=["lightning", "accelerate"],
)
def test_the_example_learns(launcher, example, written, tmp_path):
    command = [sys.executable, *launcher, EXAMPLES / example, "--output", tmp_path]
    on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.run(command, env=on_cpu, stdout=subprocess.PIPE, text=True, check=True)
    assert float(re.search(r"Accuracy (\S+)", output.stdout)[1]) > 0.95
    assert list(tmp_path.glob(written))
