"""Computes a model's embeddings in whichever framework can."""

import importlib.util

from mpsoftmax.face.trunks.frameworks import framework_of
from mpsoftmax.face.trunks.model import Embed, Model


def embedder(model: Model) -> Embed:
    """It runs on a GPU if there is one."""
    preferred = "torch" if importlib.util.find_spec("torch") else "gluon"
    if (framework_of(model.spec) or preferred) == "torch":
        import torch

        from mpsoftmax.face.trunks.torch import build_trunk

        device = "cuda" if torch.cuda.is_available() else "cpu"
        return build_trunk(model).to(device).embed

    from mpsoftmax.face.trunks import gluon
    from mpsoftmax.gluon.compat import mx

    ctx = mx.gpu() if mx.context.num_gpus() else mx.cpu()
    return gluon.embedder(model, ctx)
