"""The head for PyTorch, with one shard per rank."""

from mpsoftmax.core.margins import (
    AdaFace,
    ArcFace,
    CombinedMargin,
    CosFace,
    CurricularFace,
    MagFace,
)
from mpsoftmax.torch.clip import clip_grad_norm_
from mpsoftmax.torch.distributed.ddp import keep_sharded
from mpsoftmax.torch.embedding import ShardedEmbedding
from mpsoftmax.torch.guard import StepGuard
from mpsoftmax.torch.head import ShardedSoftmaxHead
from mpsoftmax.torch.linear_loss.function import linear_cross_entropy, linear_log_probs
from mpsoftmax.torch.optim import ShardAdamW, ShardSGD
from mpsoftmax.torch.saving.optimizers import load_optimizer, save_optimizer
from mpsoftmax.torch.saving.state_dicts import local_state_dict

__all__ = [
    "AdaFace",
    "ArcFace",
    "CombinedMargin",
    "CosFace",
    "CurricularFace",
    "MagFace",
    "ShardAdamW",
    "ShardSGD",
    "ShardedEmbedding",
    "ShardedSoftmaxHead",
    "StepGuard",
    "clip_grad_norm_",
    "keep_sharded",
    "linear_cross_entropy",
    "linear_log_probs",
    "load_optimizer",
    "local_state_dict",
    "save_optimizer",
]
