"""A sharded softmax head for classifiers whose last layer is too big for one device.

The margins load no framework. The Gluon names load MXNet on first use, and the PyTorch head is in
`mpsoftmax.torch`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mpsoftmax.core.margins import (
    AdaFace,
    ArcFace,
    CombinedMargin,
    CosFace,
    CurricularFace,
    MagFace,
)

if TYPE_CHECKING:
    from mpsoftmax.gluon.embedding import ShardedEmbedding
    from mpsoftmax.gluon.head import ShardedSoftmaxHead
    from mpsoftmax.gluon.prelu import repair_prelu
    from mpsoftmax.gluon.trainer import ShardedTrainer

__version__ = "0.2.0"
__all__ = [
    "AdaFace",
    "ArcFace",
    "CombinedMargin",
    "CosFace",
    "CurricularFace",
    "MagFace",
    "ShardedEmbedding",
    "ShardedSoftmaxHead",
    "ShardedTrainer",
    "repair_prelu",
]

_GLUON_MODULES = {
    "ShardedEmbedding": "embedding",
    "ShardedSoftmaxHead": "head",
    "ShardedTrainer": "trainer",
    "repair_prelu": "prelu",
}


def __getattr__(name: str) -> Any:
    if name not in _GLUON_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"mpsoftmax.gluon.{_GLUON_MODULES[name]}"), name)
