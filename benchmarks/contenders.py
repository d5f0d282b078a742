"""The ArcFace heads that `benchmarks.head` compares. Each starts from the same weights."""

import sys
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn import functional

from benchmarks.exact import MARGIN, SCALE, arcface
from mpsoftmax.torch import (
    ArcFace,
    CurricularFace,
    MagFace,
    ShardAdamW,
    ShardedSoftmaxHead,
    ShardSGD,
)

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
    # Which of `exact`'s losses it computes.
    kind: bool | str = True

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
        group = self.optimizer.param_groups[0]
        return change / group["lr"] - group["weight_decay"] * before.double()

    def sampled_rows(self) -> torch.Tensor:
        """Of the first step."""
        return self.optimizer.state[self.weight]["momentum_buffer"].any(1).nonzero()[:, 0]


# Where two centres are almost equally close, bfloat16 products choose the other one.
_CENTER_LIMITS = (1e-3, 0.15, 0.15)
_KINDS = {
    True: {"margin": ArcFace(MARGIN, SCALE)},
    "filtered": {"margin": ArcFace(MARGIN, SCALE), "interclass_threshold": 0.4},
    "curricular": {"margin": CurricularFace(MARGIN, SCALE)},
    "magface": {"margin": MagFace()},
}


class Ours(Contender):
    def __init__(
        self,
        classes: int,
        kind: bool | str = True,
        momentum: float = SGD["momentum"],
        decay: float = SGD["weight_decay"],
        **options: object,
    ) -> None:
        head = ShardedSoftmaxHead(classes, WIDTH, device="meta", **_KINDS[kind], **options)
        self.head, self.kind = head.to_empty(device="cuda"), kind
        self.weight, self.optimizer = head.weight, ShardSGD(head, SGD["lr"], momentum, decay)
        fill(self.weight)
        for buffer in head.buffers():
            buffer.zero_()
        if head.sub_centers > 1:
            self.limits = _CENTER_LIMITS

    def loss(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return self.head(x, labels)


class OursOverScores(Ours):
    """ArcFace as a user would write it."""

    def loss(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            target, others, _ = self.head.scores(x, labels)
        return functional.softplus(others - SCALE * arcface(target / SCALE)).mean()


class OursWithLabels(Ours):
    """The same loss, though each row names seven more classes and so gets them apart."""

    def loss(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        classes = len(self.weight)
        several = (labels[:, None] + torch.arange(8, device=x.device) * (classes // 9)) % classes
        with torch.autocast("cuda", torch.bfloat16):
            targets, others, _ = self.head.scores(x, several)
        others = torch.logaddexp(others, targets[:, 1:].logsumexp(1))
        return functional.softplus(others - SCALE * arcface(targets[:, 0] / SCALE)).mean()


class OursAdamW(Ours):
    def __init__(self, classes: int) -> None:
        super().__init__(classes)
        self.optimizer = ShardAdamW(self.head, lr=1e-4)

    def first_gradient(self, rows: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
        return self.optimizer.state[self.weight]["exp_avg"][rows] * 10


def _dense_loss(x: torch.Tensor, labels: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    x, weight = functional.normalize(x), functional.normalize(weight, dim=-1)
    cosines = (x.bfloat16() @ weight.flatten(0, -2).bfloat16().T).float()
    if weight.ndim == 3:
        cosines = cosines.unflatten(1, weight.shape[:2]).amax(2)
    target = arcface(cosines.gather(1, labels[:, None]))
    is_target = torch.arange(len(weight), device=x.device) == labels[:, None]
    return functional.cross_entropy(SCALE * torch.where(is_target, target, cosines), labels)


class Compiled(Contender):
    def __init__(self, classes: int, sub_centers: int = 1) -> None:
        shape = (classes, WIDTH) if sub_centers == 1 else (classes, sub_centers, WIDTH)
        self.weight = torch.empty(shape, device="cuda", requires_grad=True)
        if sub_centers > 1:
            self.limits = _CENTER_LIMITS
        self.optimizer = torch.optim.SGD([self.weight], fused=True, **SGD)
        self.compiled = torch.compile(_dense_loss, dynamic=False)
        fill(self.weight)

    def loss(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return self.compiled(x, labels, self.weight)


@cache
def join_one_rank_group() -> None:
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)


@cache
def _insightface_modules(folder: Path) -> tuple:
    sys.path.insert(0, str(folder / "recognition" / "arcface_torch"))
    join_one_rank_group()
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
