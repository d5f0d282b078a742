"""Builds a trunk in PyTorch."""

import numpy as np
import torch
from torch import nn

from mpsoftmax.face.trunks import layers
from mpsoftmax.face.trunks.model import Model


class _Chain(nn.Module):
    def __init__(self, chain: layers.Chain) -> None:
        super().__init__()
        self.order = tuple(chain.layers)
        self.residual = chain.shortcut is not None
        for name, layer in chain.layers.items():
            self.add_module(name, _build(layer))
        if chain.shortcut is not None:
            self.add_module(layers.SHORTCUT, _Chain(chain.shortcut))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        for name in self.order:
            y = getattr(self, name)(y)
        return y + getattr(self, layers.SHORTCUT)(x) if self.residual else y


class _EmbeddingNorm(nn.BatchNorm1d):
    """Returns its weights' type under autocast too: a margin needs a precise embedding."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input.to(self.weight.dtype))


class Trunk(_Chain):
    """Maps (N, 3, height, width) RGB pixels, 0 to 255 in any type, to float32 embeddings."""

    def __init__(self, model: Model) -> None:
        super().__init__(model.spec.layers())
        self.spec = model.spec
        self.load_state_dict({name: torch.tensor(array) for name, array in model.weights.items()})

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward((x - layers.PIXEL_MIDPOINT) / layers.PIXEL_MIDPOINT)

    def to_model(self) -> Model:
        """A copy of the current weights."""
        state = self.state_dict()
        weights = {
            name: state[name].to("cpu", torch.float32).numpy().copy() for name in self.spec.shapes()
        }
        return Model(self.spec, weights)

    @torch.no_grad()
    def embed(self, pixels: np.ndarray) -> np.ndarray:
        """Embeds a host batch with the running statistics, also in the middle of training."""
        was_training = self.training
        self.eval()
        try:
            batch = torch.tensor(pixels, device=next(self.parameters()).device)
            return self.forward(batch).float().cpu().numpy()
        finally:
            self.train(was_training)


def _build(layer: layers.Layer) -> nn.Module:
    match layer:
        case layers.Conv(inputs, outputs, kernel, _, stride, padding, groups):
            return nn.Conv2d(inputs, outputs, kernel, stride, padding, groups=groups, bias=False)
        case layers.Dense():
            return nn.Linear(layer.inputs, layer.outputs, layer.bias)
        case layers.Norm():
            kind = _EmbeddingNorm if layer.flat else nn.BatchNorm2d
            norm = kind(layer.channels, eps=layers.NORM_EPSILON)
            norm.weight.requires_grad_(layer.learn_scale)
            return norm
        case layers.PReLU():
            return nn.PReLU(layer.channels)
        case layers.ReLU():
            return nn.ReLU()
        case layers.MaxPool():
            return nn.MaxPool2d(2)
        case layers.Flatten():
            return nn.Flatten()
        case layers.Chain():
            return _Chain(layer)
