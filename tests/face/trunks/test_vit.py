import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mpsoftmax.face.trunks.architectures import TrunkSpec
from mpsoftmax.face.trunks.model import random_model
from mpsoftmax.face.trunks.torch import build_trunk
from tests.face.trunks.samples import pixels_for, relative_error, trained_looking


def reference(model, pixels):
    """The published architecture once more, in float64."""
    w = {name: torch.tensor(weight).double() for name, weight in model.weights.items()}

    def linear(x, at):
        return F.linear(x, w[f"{at}.weight"].flatten(1), w.get(f"{at}.bias"))

    def norm(x, at):
        return F.layer_norm(x, x.shape[-1:], w[f"{at}.weight"], w[f"{at}.bias"])

    patches = F.unfold(torch.tensor(pixels).double() / 127.5 - 1, 9, stride=9).mT
    x = linear(patches, "patch_embed.proj") + w["pos_embed"]
    for at in (f"blocks.{number}" for number in range(12)):
        parts = linear(norm(x, f"{at}.norm1"), f"{at}.attn.qkv").chunk(3, -1)
        heads = [
            (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v
            for q, k, v in zip(*(part.chunk(8, -1) for part in parts))
        ]
        x = x + linear(torch.cat(heads, -1), f"{at}.attn.proj")
        x = x + linear(linear(norm(x, f"{at}.norm2"), f"{at}.mlp.fc1").clamp(0, 6), f"{at}.mlp.fc2")
    x = norm(x, "norm").flatten(1)
    for place in (0, 2):
        roles = ("running_mean", "running_var", "weight", "bias")
        batch_norm = (w[f"feature.{place + 1}.{role}"] for role in roles)
        x = F.batch_norm(linear(x, f"feature.{place}"), *batch_norm, eps=2e-5)
    return x.numpy()


def test_embeddings_match_the_published_architecture():
    model = trained_looking("vit_t", 16, (20, 29))
    pixels = pixels_for(model)
    assert relative_error(build_trunk(model).embed(pixels), reference(model, pixels)) < 1e-5


@pytest.mark.parametrize(("name", "seen"), [("vit_t", 10), ("vit_t_dp005_mask0", 12)])
def test_training_hides_a_tenth_of_the_tokens_and_leaves_no_weight_unused(name, seen):
    model = random_model(TrunkSpec(name, 8, (27, 36)), seed=0)
    trunk, tokens = build_trunk(model), []
    trunk.network.blocks.register_forward_pre_hook(lambda _, x: tokens.append(x[0].shape[1]))
    with torch.autocast("cpu", torch.bfloat16):
        embeddings = trunk(torch.tensor(pixels_for(model, 4)))
    embeddings[0].sum().backward()
    assert tokens == [seen] and embeddings.dtype == torch.float32
    assert all(p.grad is not None for p in trunk.parameters() if p.requires_grad)
    assert np.std(model.weights["blocks.3.mlp.fc1.weight"]) == pytest.approx(0.02, rel=0.01)
