"""The head for PyTorch, with one shard per rank."""

from mpsoftmax.core.margins import AdaFace, ArcFace, CombinedMargin, CosFace
from mpsoftmax.torch.clip import clip_grad_norm_
from mpsoftmax.torch.head import ShardedSoftmaxHead
from mpsoftmax.torch.optim import ShardAdamW, ShardSGD

__all__ = [
    "AdaFace",
    "ArcFace",
    "CombinedMargin",
    "CosFace",
    "ShardAdamW",
    "ShardSGD",
    "ShardedSoftmaxHead",
    "clip_grad_norm_",
]
