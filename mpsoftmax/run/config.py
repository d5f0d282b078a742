"""The config keys that every training job has."""

import math
from dataclasses import dataclass
from typing import Any

from mpsoftmax.core.draws import MOST_GRADIENT_SAMPLES
from mpsoftmax.run.settings import setting

MAX_DEVICES = 256


@dataclass(frozen=True)
class RunConfig:
    output: str | None = setting(None, "the run's folder (default: a new one under runs/)")
    seed: int = setting(0, "for the weights, the order and the sampling", least=0, most=2**31 - 1)

    framework: str = setting(
        "auto", "auto is the one that can use the GPUs", choices=("auto", "gluon", "torch")
    )
    gpus: int | None = setting(
        None, "devices on this machine (default: every GPU)", least=1, most=MAX_DEVICES
    )
    cpu: bool = setting(False, "use that many CPU devices instead of GPUs")
    precision: str = setting(
        "float32",
        "of the trunk; mixed is the best 16-bit type that the GPUs have",
        choices=("float32", "mixed", "bfloat16", "float16"),
    )
    compile: bool = setting(
        False, "start slower and step faster, with a compiled trunk (PyTorch only)"
    )

    engine: str = setting(
        "auto", "what runs the head", choices=("auto", "native", "cuda", "triton")
    )
    compute_dtype: str | None = setting(
        None,
        "type of the head's products (default: the trunk's); int8 needs gradient_samples",
        choices=("float32", "bfloat16", "float16", "int8"),
    )
    sample_rate: float = setting(1.0, "share of the classes used in a step", above=0, most=1)
    gradient_samples: int | None = setting(
        None,
        "classes that each shard draws for a sample's gradient (default: the exact gradient)",
        least=1,
        most=MOST_GRADIENT_SAMPLES,
    )

    batch_size: int = setting(512, "samples in a pass, over all devices", least=1, most=2**20)
    accumulate: int = setting(1, "passes whose gradients make one step", least=1, most=1024)
    epochs: float | None = setting(None, "length of the run in epochs", above=0, replaces="steps")
    steps: int | None = setting(None, "length of the run in steps", least=1, replaces="epochs")

    optimizer: str = setting("sgd", "for the trunk and the head", choices=("sgd", "adamw"))
    lr: float = setting(0.1, "peak learning rate", least=0)
    momentum: float = setting(0.9, "of SGD", least=0, most=1)
    weight_decay: float = setting(5e-4, "on every trained weight", least=0)
    clip_norm: float | None = setting(None, "bound on the norm of the trunk's gradient", above=0)
    schedule: str = setting(
        "cosine", "decay after the warm-up", choices=("cosine", "polynomial", "step")
    )
    warmup: float = setting(0.0, "share of the run in which the rate rises", least=0, most=1)
    power: float = setting(1.0, "exponent of polynomial decay", least=0)
    milestones: tuple[float, ...] = setting(
        (), "shares of the run at which step decay divides the rate by 10", least=0, most=1
    )

    log_every: int = setting(20, "steps between lines of metrics", least=1)
    checkpoint_every: int | None = setting(
        None, "steps between checkpoints, besides the one at each evaluation", least=1
    )
    keep_checkpoints: int = setting(2, "how many of the newest stay", least=1)
    max_skipped: int = setting(25, "non-finite steps in a row that stop the run", least=1)
    deterministic: bool = setting(False, "use only cuDNN's repeatable algorithms, untuned")

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give the length of the run as either steps or epochs")

    @property
    def cpu_will_do(self) -> bool:
        """Whether the run is small enough to fall back to the CPU unasked."""
        return False

    def resumed(self, started: Any) -> Any:
        """The config for going on from a checkpoint. `started` is the run's stored config.

        A job clears the keys that only name its first weights, whose files may be gone by now.
        """
        return self

    def logs(self, step: int) -> bool:
        """Whether a step, counted from 1, is sure to get a line of metrics."""
        return step == 1 or step % self.log_every == 0

    def rates(self, step: int, lr: float) -> tuple[float, float]:
        """The trunk's and the head's, in a step, counted from 0, whose scheduled rate is `lr`."""
        return lr, lr

    def total_steps(self, batches_per_epoch: int) -> int:
        return self.steps or math.ceil((self.epochs or 0) * batches_per_epoch / self.accumulate)

    def learning_rate(self, step: int, total: int) -> float:
        """The rate of step `step`, counted from 0. It depends on nothing that happened before."""
        rising = round(self.warmup * total)
        if step < rising:
            return self.lr * (step + 1) / rising
        if self.schedule == "step":
            return self.lr / 10 ** sum(step >= round(share * total) for share in self.milestones)
        done = (step - rising) / (total - rising)
        if self.schedule == "cosine":
            return self.lr * (1 + math.cos(math.pi * done)) / 2
        return self.lr * (1 - done) ** self.power
