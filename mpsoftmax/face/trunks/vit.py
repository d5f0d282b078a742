"""The sizes and the weights of arcface_torch's vision transformers, without a framework."""

from typing import NamedTuple

import numpy as np

PATCH = 9  # The side of the square of pixels that becomes one token.
HEADS = 8
MLP_RATIO = 4


class Vit(NamedTuple):
    width: int
    depth: int
    # The chance that training skips a branch of the last block. It is 0 in the first.
    drop_path: float
    # The share of the tokens that training hides. arcface_torch takes 0.1 for any positive share.
    masked: float


# The long names are those of its WebFace42M recipes. They differ only in how they train.
VITS = {
    "vit_t": Vit(256, 12, 0.1, 0.1),
    "vit_s": Vit(512, 12, 0.1, 0.1),
    "vit_b": Vit(512, 24, 0.1, 0.1),
    "vit_l": Vit(768, 24, 0.05, 0.1),
    "vit_h": Vit(1024, 48, 0.1, 0),
    "vit_t_dp005_mask0": Vit(256, 12, 0.05, 0),
    "vit_s_dp005_mask_0": Vit(512, 12, 0.05, 0),
    "vit_b_dp005_mask_005": Vit(512, 24, 0.05, 0.1),
    "vit_l_dp005_mask_005": Vit(768, 24, 0.05, 0.1),
}


def same_weights(name: str, other: str) -> bool:
    """Whether these are ViTs of one width and depth."""
    return name in VITS and other in VITS and VITS[name][:2] == VITS[other][:2]


def count_tokens(image_size: tuple[int, int]) -> int:
    return (image_size[0] // PATCH) * (image_size[1] // PATCH)


def vit_shapes(vit: Vit, tokens: int, embedding_size: int) -> dict[str, tuple[int, ...]]:
    width, hidden = vit.width, MLP_RATIO * vit.width
    with_bias = {"patch_embed.proj": (width, 3, PATCH, PATCH), "norm": (width,)}
    shapes: dict[str, tuple[int, ...]] = {
        "pos_embed": (1, tokens, width),
        "mask_token": (1, 1, width),
    }
    for block in (f"blocks.{number}" for number in range(vit.depth)):
        shapes[f"{block}.attn.qkv.weight"] = (3 * width, width)
        with_bias |= {
            f"{block}.norm1": (width,),
            f"{block}.attn.proj": (width, width),
            f"{block}.norm2": (width,),
            f"{block}.mlp.fc1": (hidden, width),
            f"{block}.mlp.fc2": (width, hidden),
        }
    for layer, shape in with_bias.items():
        shapes |= {f"{layer}.weight": shape, f"{layer}.bias": shape[:1]}
    for place, inputs, outputs in ((0, tokens * width, width), (2, width, embedding_size)):
        shapes[f"feature.{place}.weight"] = (outputs, inputs)
        for role in ("weight", "bias", "running_mean", "running_var"):
            shapes[f"feature.{place + 1}.{role}"] = (outputs,)
    return shapes


def initial_weight(name: str, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
    if name.startswith("patch_embed"):
        bound = (3 * PATCH**2) ** -0.5
        return generator.uniform(-bound, bound, shape).astype(np.float32)
    if len(shape) > 1:
        return 0.02 * generator.standard_normal(shape, np.float32)
    return np.full(shape, name.endswith(("weight", "running_var")), np.float32)
