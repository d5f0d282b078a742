"""A vision transformer in PyTorch, with the parameter names of arcface_torch's."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpsoftmax.face.trunks.vit import HEADS, MLP_RATIO, PATCH, Vit

_FEATURE_EPSILON = 2e-5


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.proj = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        # Each is (batch, heads, tokens, width / heads).
        query, key, value = self.qkv(tokens).unflatten(2, (3, HEADS, -1)).transpose(1, 3).unbind(2)
        mixed = F.scaled_dot_product_attention(query, key, value)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class _Block(nn.Module):
    def __init__(self, width: int, drop_path: float) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.norm1, self.attn = nn.LayerNorm(width), _Attention(width)
        self.norm2, hidden = nn.LayerNorm(width), MLP_RATIO * width
        self.mlp = nn.Sequential(
            OrderedDict(fc1=nn.Linear(width, hidden), act=nn.ReLU6(), fc2=nn.Linear(hidden, width))
        )
        self.add_branches = _add_branches

    def forward(self, tokens: Tensor) -> Tensor:
        # Drawn apart from the branches, which then compile once for all rates of dropping.
        return self.add_branches(self, tokens, self._kept(tokens), self._kept(tokens))

    def _kept(self, tokens: Tensor) -> Tensor | None:
        """Stochastic depth: in training, some images skip a whole branch. Their factor is 0."""
        if not (self.training and self.drop_path):
            return None
        return F.dropout(tokens.new_ones(len(tokens), 1, 1), self.drop_path)


def _add_branches(
    block: _Block, tokens: Tensor, attn_kept: Tensor | None, mlp_kept: Tensor | None
) -> Tensor:
    for norm, layer, kept in (
        (block.norm1, block.attn, attn_kept),
        (block.norm2, block.mlp, mlp_kept),
    ):
        branch = layer(norm(tokens))
        tokens = tokens + (branch if kept is None else branch * kept.to(branch.dtype))
    return tokens


class VisionTransformer(nn.Module):
    """Maps (N, 3, height, width) RGB in [-1, 1] to embeddings. Its weights are yet to be loaded."""

    def __init__(self, vit: Vit, tokens: int, embedding_size: int) -> None:
        super().__init__()
        width = vit.width
        self.visible = max(1, int(tokens * (1 - vit.masked)))
        self.patch_embed = nn.Sequential(OrderedDict(proj=nn.Conv2d(3, width, PATCH, PATCH)))
        self.pos_embed = nn.Parameter(torch.zeros(1, tokens, width))
        self.mask_token = nn.Parameter(torch.zeros(1, 1, width), self.visible < tokens)
        self.blocks = nn.Sequential(
            *(_Block(width, vit.drop_path * place / (vit.depth - 1)) for place in range(vit.depth))
        )
        self.norm = nn.LayerNorm(width)
        self.feature = nn.Sequential(
            nn.Linear(tokens * width, width, bias=False),
            nn.BatchNorm1d(width, _FEATURE_EPSILON),
            nn.Linear(width, embedding_size, bias=False),
            nn.BatchNorm1d(embedding_size, _FEATURE_EPSILON),
        )

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patch_embed(images).flatten(2).transpose(1, 2) + self.pos_embed
        if self.training and self.visible < tokens.shape[1]:
            tokens = self._encode_some(tokens)
        else:
            tokens = self.norm(self.blocks(tokens))
        *layers, last_norm = self.feature
        features = tokens.flatten(1)
        for layer in layers:
            features = layer(features)
        # Not in autocast's 16 bits: a margin needs a precise embedding.
        return last_norm(features.to(self.pos_embed.dtype))

    def compile_blocks(self, compiler: Callable[[Any], Any]) -> None:
        for block in self.blocks:
            block.add_branches = compiler(_add_branches)

    def _encode_some(self, tokens: Tensor) -> Tensor:
        """The blocks see a random choice of each image's tokens; `mask_token` fills the gaps."""
        order = torch.rand(tokens.shape[:2], device=tokens.device).argsort(1)
        places = order[:, : self.visible, None].expand(-1, -1, tokens.shape[2])
        encoded = self.norm(self.blocks(tokens.gather(1, places)))
        return self.mask_token.expand_as(tokens).scatter(1, places, encoded.to(tokens.dtype))
