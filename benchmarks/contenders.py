"""The ArcFace heads that `benchmarks.head` compares. Each starts from the same weights."""

import sys
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn import functional

from benchmarks.exact import MARGIN, SCALE, arcface
from mpsoftmax.torch import ArcFace, ShardAdamW, ShardedSoftmaxHead, ShardSGD

WIDTH = 512
SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 5e-4}


def fill(weight: torch.Tensor) -> None:
    torch.manual_seed(1)
    for chunk in weight.detach().split(2**20):
        chunk.normal_(0, 0.01)


class Contender:
    weight: torch.Tensor
    optimizer: torch.optim.Optimizer
    # The largest relative errors that pass: loss, embedding gradient, weight gradient.
    limits = (1e-3, 3e-2, 3e-2)

    def loss(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def step(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x.grad = None
        loss = self.loss(x, labels)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def first_gradient(self, rows: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
        """Of these rows, read off the first step's change to them."""
        change = before.double() - self.weight.detach()[rows].double()
        return change / SGD["lr"] - SGD["weight_decay"] * before.double()

    def sampled_rows(self) -> torch.Tensor:
        """Of the first step."""
        return self.optimizer.state[self.weight]["momentum_buffer"].any(1).nonzero()[:, 0]


class Ours(Contender):
    def __init__(self, classes: int, **options: object) -> None:
        head = ShardedSoftmaxHead(
            classes, WIDTH, margin=ArcFace(MARGIN, SCALE), device="meta", **options
        )
        self.head = head.to_empty(device="cuda")
        self.weight, self.optimizer = head.weight, ShardSGD(head, **SGD)
        fill(self.weight)

    def loss(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return self.head(x, labels)


class OursAdamW(Ours):
    def __init__(self, classes: int) -> None:
        super().__init__(classes)
        self.optimizer = ShardAdamW(self.head, lr=1e-4)

    def first_gradient(self, rows: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
        return self.optimizer.state[self.weight]["exp_avg"][rows] * 10


def _dense_loss(x: torch.Tensor, labels: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    x, weight = functional.normalize(x), functional.normalize(weight)
    cosines = (x.bfloat16() @ weight.bfloat16().T).float()
    target = arcface(cosines.gather(1, labels[:, None]))
    is_target = torch.arange(len(weight), device=x.device) == labels[:, None]
    return functional.cross_entropy(SCALE * torch.where(is_target, target, cosines), labels)


class Compiled(Contender):
    def __init__(self, classes: int) -> None:
        self.weight = torch.empty(classes, WIDTH, device="cuda", requires_grad=True)
        self.optimizer = torch.optim.SGD([self.weight], fused=True, **SGD)
        self.compiled = torch.compile(_dense_loss, dynamic=False)
        fill(self.weight)

    def loss(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return self.compiled(x, labels, self.weight)


@cache
def _insightface_modules(folder: Path) -> tuple:
    sys.path.insert(0, str(folder / "recognition" / "arcface_torch"))
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    from losses import CombinedMarginLoss
    from partial_fc_v2 import PartialFC_V2

    return CombinedMarginLoss, PartialFC_V2


class InsightFace(Contender):
    # Its margin is applied with autograd off, so its gradients are those of another function.
    limits = (1e-3, 0.3, 0.3)

    def __init__(self, classes: int, folder: Path, sample_rate: float = 1.0) -> None:
        margin, head = _insightface_modules(folder)
        with torch.device("meta"):
            self.head = head(
                margin(SCALE, 1.0, MARGIN, 0.0), WIDTH, classes, sample_rate, fp16=True
            )
        self.weight = self.head.to_empty(device="cuda").weight
        self.optimizer = torch.optim.SGD([self.weight], **SGD)
        fill(self.weight)

    def loss(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return self.head(x, labels)

    def sampled_rows(self) -> torch.Tensor:
        return self.head.weight_index
