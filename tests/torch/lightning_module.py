"""The Lightning module of `test_lightning.py`. An epoch has four batches."""

import torch
from lightning.pytorch import LightningModule

from mpsoftmax.torch import ShardedEmbedding
from tests.torch.wrapped import my_batch


class Classifier(LightningModule):
    def __init__(self, model, deferred, adam, manual):
        super().__init__()
        self.model, self.deferred, self.adam = model, deferred, adam
        self.automatic_optimization = not manual
        self.clip, self.spoiled_step, self.step = None, None, None

    def train_dataloader(self):
        return range(4)

    def val_dataloader(self):
        return range(1)

    def training_step(self, number):
        self.step = 4 * self.current_epoch + number
        loss = self.model(*my_batch(self.step, self.model.head.num_classes))
        if self.automatic_optimization:
            return loss * torch.inf if self.deferred and self.step == self.spoiled_step else loss
        self.manual_backward(loss)
        self.clip()
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def on_after_backward(self):
        if not self.deferred and self.step == self.spoiled_step and self.global_rank == 1:
            self.model.head.weight.grad[3] = torch.inf

    def validation_step(self, number):
        loss = self.model(*my_batch(number, self.model.head.num_classes))
        self.log("loss", loss, batch_size=1, sync_dist=True)

    def configure_optimizers(self):
        optimizers = self.model.make_optimizers(self.deferred, self.adam)
        # These change nothing, but Lightning must accept, step and store them.
        return optimizers, [torch.optim.lr_scheduler.MultiStepLR(o, [9]) for o in optimizers]


class Evaluated(LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def predict_step(self, x):
        return self.model.head.predict(self.model.trunk(x), 2)[0]

    def validation_step(self, batch, batch_idx, dataloader_idx):
        head, (x, labels) = self.model.head, batch
        head.scores(ShardedEmbedding(head)(labels), labels)
        head.scores(x, torch.stack([labels, labels], 1))
        head.label_rank(x, labels), head.predict(x, 3, exclude=labels[:, None])
        loss = head(self.model.trunk(x), labels, "none").mean()
        self.log("loss", loss, batch_size=len(x), sync_dist=True)
