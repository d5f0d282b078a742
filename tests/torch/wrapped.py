"""A small model and its dense float64 twin."""

import numpy as np
import torch
import torch.distributed as dist

from mpsoftmax.torch import ShardAdamW, ShardedSoftmaxHead, ShardSGD
from tests.reference import adaface_statistics, assert_close, dense_losses
from tests.torch.harness import DEVICE

BATCH, WIDTH = 12, 8
SGD = {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.01}
ADAMW = {"lr": 0.01, "eps": 1e-3}


def batch_of(step, classes):
    generator = torch.Generator().manual_seed(step)
    x = torch.randn(BATCH, WIDTH, generator=generator)
    return x, torch.randint(classes, (BATCH,), generator=generator)


def my_batch(step, classes):
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return [array.chunk(size)[rank].to(DEVICE) for array in batch_of(step, classes)]


class Model(torch.nn.Module):
    """The same at any number of ranks. The trunk's last bias leaves an FSDP rank with no rows."""

    def __init__(self, classes=29, seed=0, **options):
        super().__init__()
        torch.manual_seed(seed)
        layers = (torch.nn.Linear(WIDTH, 2), torch.nn.Linear(2, WIDTH))
        self.trunk = torch.nn.Sequential(layers[0], torch.nn.Tanh(), layers[1])
        self.head = ShardedSoftmaxHead(classes, WIDTH, **options)
        with torch.no_grad():
            self.head.weight *= 30
        if not self.head.weight.is_meta:
            self.to(DEVICE)

    def forward(self, x, labels):
        return self.head(self.trunk(x), labels)

    def make_optimizers(self, deferred, adam=False, joint=True):
        kind, settings = (torch.optim.AdamW, ADAMW) if adam else (torch.optim.SGD, SGD)
        if joint and not deferred:
            return [kind(self.parameters(), **settings)]
        trunk = kind(self.trunk.parameters(), **settings)
        if deferred:
            return [trunk, (ShardAdamW if adam else ShardSGD)(self.head, **settings)]
        return [trunk, kind(self.head.parameters(), **settings)]


def train(model, optimizers, steps, classes=29, clip=None):
    for step in steps:
        model(*my_batch(step, classes)).backward()
        if clip is not None:
            clip()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def arrays_of(model):
    """The trunk's parameters, and then the head's whole arrays."""
    head, trunk = model.head, [p.detach() for p in model.trunk.parameters()]
    arrays = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in trunk]
    arrays = [array.cpu() for array in arrays]
    arrays += [head.get_weight(), *([] if head.bias is None else [head.get_bias()])]
    return [torch.tensor(np.asarray(array)).double() for array in arrays]


class Dense:
    """Trains a copy of `model`'s present weights on whole batches, in float64."""

    def __init__(self, model, adam=False):
        self.first = arrays_of(model)
        self.arrays = [array.clone().requires_grad_() for array in self.first]
        kind, settings = (torch.optim.AdamW, ADAMW) if adam else (torch.optim.SGD, SGD)
        self.optimizer, self.classes = kind(self.arrays, **settings), model.head.num_classes
        self.options = {"margin": model.head.margin, "sub_centers": model.head.sub_centers}
        self.statistics = None if model.head.norm_statistics is None else (20.0, 100.0)

    def loss(self, step=0):
        linear, (x, labels) = torch.nn.functional.linear, batch_of(step, self.classes)
        x = linear(linear(x.double(), *self.arrays[:2]).tanh(), *self.arrays[2:4])
        if self.statistics:
            self.statistics = adaface_statistics(x.detach(), self.statistics)
        weights, options = self.arrays[4:], self.options
        return dense_losses(x, labels, *weights, statistics=self.statistics, **options).mean()

    def train(self, steps, max_norm=None, accumulate=1):
        for step in steps:
            (self.loss(step) / accumulate).backward()
            if (step + 1) % accumulate == 0:
                if max_norm is not None:
                    assert torch.nn.utils.clip_grad_norm_(self.arrays, max_norm) > max_norm
                self.optimizer.step()
                self.optimizer.zero_grad()
        return self

    def assert_equals(self, model, tolerance=2e-4):
        """It compares the changes, which are a small part of the weights."""
        for found, expected, first in zip(arrays_of(model), self.arrays, self.first, strict=True):
            assert_close(found - first, expected - first, tolerance)
        if self.statistics:
            assert_close(model.head.norm_statistics, self.statistics)
