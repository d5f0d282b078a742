"""Trains a sharded ArcFace head with Accelerate, on noisy copies of random points.

torchrun --nproc-per-node 2 examples/train_accelerate.py
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

from mpsoftmax.torch import (
    ArcFace,
    ShardedSoftmaxHead,
    keep_sharded,
)

CLASSES = 101


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = torch.nn.Linear(32, 64)
        self.head = ShardedSoftmaxHead(CLASSES, 64, margin=ArcFace(0.3, scale=16))

    def forward(self, points, labels):
        return self.head(self.trunk(points), labels)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--output", type=Path, default="runs/accelerate")
output = parser.parse_args().output

accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
torch.manual_seed(0)
centres, labels = torch.randn(CLASSES, 32), torch.arange(CLASSES).repeat(16)
dataset = TensorDataset(centres[labels] + 0.3 * torch.randn(len(labels), 32), labels)

classifier = keep_sharded(Classifier())
model, optimizer, loader = accelerator.prepare(
    classifier,
    torch.optim.SGD(classifier.parameters(), lr=0.1, momentum=0.9),
    DataLoader(dataset, batch_size=16),
)
for _ in range(3):
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(*batch))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 5.0)
            optimizer.step()
            optimizer.zero_grad()

accelerator.save_state(output)

classes, _ = classifier.head.predict(classifier.trunk(centres.to(accelerator.device)))
accelerator.print(f"Accuracy {(classes[:, 0].cpu() == labels[:CLASSES]).float().mean():.3f}")
accelerator.end_training()
