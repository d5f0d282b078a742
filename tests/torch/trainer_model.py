"""A transformers model with a head, its dense twin, and the stock Trainer for either."""

import os

import torch
import torch.distributed as dist
from transformers import PretrainedConfig, PreTrainedModel, Trainer, TrainingArguments

from mpsoftmax.torch import ArcFace, ShardedSoftmaxHead


class Config(PretrainedConfig):
    model_type = "classifier"


class Classifier(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        torch.manual_seed(0)
        margin = ArcFace() if getattr(config, "arcface", False) else None
        self.trunk = torch.nn.Linear(8, 16)
        self.head = ShardedSoftmaxHead(29, 16, margin=margin, seed=0)
        self.post_init()

    def _init_weights(self, module):
        pass

    def forward(self, x, labels):
        return {"loss": self.head(self.trunk(x), labels)}


class Plain(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.trunk, self.weight = model.trunk, torch.nn.Parameter(model.head.weight.detach())

    def forward(self, x, labels):
        logits = self.trunk(x) @ self.weight.T
        return {"loss": torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def make_trainer(model, folder, optimizer=None):
    """Every sample is the same, so any number of ranks has the same gradient."""
    if dist.is_initialized():
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        os.environ["MASTER_ADDR"] = "127.0.0.1"
    arguments = TrainingArguments(
        str(folder),
        max_steps=4,
        save_steps=2,
        learning_rate=0.05,
        adam_epsilon=1e-3,
        max_grad_norm=0.2,
        per_device_train_batch_size=1,
        use_cpu=True,
        ddp_backend="gloo" if dist.is_initialized() else None,
        report_to=[],
        disable_tqdm=True,
    )
    x = torch.randn(5, 8, generator=torch.Generator().manual_seed(1))
    samples = [{"x": x, "labels": torch.tensor([0, 9, 14, 20, 28])}] * 12
    return Trainer(model, arguments, train_dataset=samples, optimizers=(optimizer, None))
