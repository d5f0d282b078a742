"""Trains a sharded ArcFace head with Lightning, on noisy copies of random points.

python examples/train_lightning.py --devices 2
"""

import argparse

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

from mpsoftmax.lightning import ShardedHeadStrategy
from mpsoftmax.torch import ArcFace, ShardedSoftmaxHead, ShardSGD

CLASSES = 101


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.trunk = torch.nn.Linear(32, 64)
        self.head = ShardedSoftmaxHead(CLASSES, 64, margin=ArcFace(0.3, scale=16))

    def training_step(self, batch):
        points, labels = batch
        return self.head(self.trunk(points), labels)

    def validation_step(self, batch):
        points, labels = batch
        classes, _ = self.head.predict(self.trunk(points))
        self.log("accuracy", (classes[:, 0] == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return [
            torch.optim.SGD(self.trunk.parameters(), lr=0.1, momentum=0.9),
            ShardSGD(self.head, lr=0.1, momentum=0.9),
        ]


def loader(centres, copies):
    labels = torch.arange(CLASSES).repeat(copies)
    points = centres[labels] + 0.3 * torch.randn(len(labels), 32)
    return DataLoader(TensorDataset(points, labels), batch_size=32)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=int, default=2, help="GPUs, or else CPU processes")
    parser.add_argument("--output", default="runs/lightning")
    args = parser.parse_args()

    lightning.seed_everything(0)
    centres = torch.randn(CLASSES, 32)
    trainer = lightning.Trainer(
        strategy=ShardedHeadStrategy(),
        devices=args.devices,
        max_epochs=3,
        gradient_clip_val=5.0,
        default_root_dir=args.output,
        logger=False,
    )
    trainer.fit(Classifier(), loader(centres, 16), loader(centres, 2))
    trainer.print(f"Accuracy {trainer.callback_metrics['accuracy']:.3f}")
    # Lightning leaves a gloo group open, and its threads can abort a process that is ending.
    torch.distributed.destroy_process_group()
