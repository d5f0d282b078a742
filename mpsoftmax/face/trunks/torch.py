"""Builds a trunk in PyTorch."""

from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import nn

from mpsoftmax.face.trunks import layers, user_code
from mpsoftmax.face.trunks.architectures import Kind, TrunkSpec
from mpsoftmax.face.trunks.model import Model, check_shapes
from mpsoftmax.face.trunks.torch_onnx import OnnxNetwork
from mpsoftmax.face.trunks.torch_vit import VisionTransformer
from mpsoftmax.face.trunks.vit import VITS, count_tokens

_BATCH_COUNT = "num_batches_tracked"  # BatchNorm's, which is not stored.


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

    def blocks(self) -> Iterator[nn.Module]:
        """The chain in parts that run one after another: residual units, and runs of layers."""
        if self.residual:
            yield self
            return
        every: list[Any] = [getattr(self, name) for name in self.order]
        for nested, children in groupby(every, lambda child: isinstance(child, _Chain)):
            if nested:
                yield from (block for child in children for block in child.blocks())
            else:
                yield nn.Sequential(*children)


class _EmbeddingNorm(nn.BatchNorm1d):
    """Returns its weights' type under autocast too: a margin needs a precise embedding."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input.to(self.weight.dtype))


class _OnPixels(nn.Module):
    """Maps (N, 3, height, width) RGB pixels, 0 to 255 in any type, to float32 embeddings."""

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


class Trunk(_Chain, _OnPixels):
    """A trunk that is described as layers."""

    def __init__(self, model: Model) -> None:
        super().__init__(model.spec.layers())
        self.spec = model.spec
        self._compiled_blocks: list[Callable[[torch.Tensor], torch.Tensor]] = []
        _load(self, model)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = _scaled(x)
        if not self._compiled_blocks:
            return super().forward(x)
        for block in self._compiled_blocks:
            x = block(x)
        return x

    def compile_blocks(self, compiler: Callable[[Any], Any]) -> None:
        self._compiled_blocks = [compiler(block) for block in self.blocks()]

    def to_model(self) -> Model:
        """A copy of the current weights."""
        return Model(self.spec, host_weights(self.state_dict()))


class ModuleTrunk(_OnPixels):
    """A ViT, an ONNX graph or a user's module, which is its `network` and takes RGB in [-1, 1]."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.spec = spec = model.spec
        self._graph = model.graph
        self.network: nn.Module
        if spec.kind is Kind.VIT:
            tokens = count_tokens(spec.image_size)
            self.network = VisionTransformer(VITS[spec.name], tokens, spec.embedding_size)
        elif spec.kind is Kind.ONNX:
            self.network = OnnxNetwork(model)
        else:
            self.network = _users_network(spec, seed=0)
        _load(self.network, model)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Training batches come channels-last, where the `view` in many a module would fail.
        embeddings = self.network(_scaled(x.contiguous()))
        return embeddings.to(torch.promote_types(embeddings.dtype, torch.float32))

    def compile_blocks(self, compiler: Callable[[Any], Any]) -> None:
        assert isinstance(self.network, VisionTransformer)
        self.network.compile_blocks(compiler)

    def to_model(self) -> Model:
        """A copy of the current weights."""
        return Model(self.spec, host_weights(self.network.state_dict()), self._graph)


def build_trunk(model: Model) -> Trunk | ModuleTrunk:
    return Trunk(model) if model.spec.kind is Kind.LAYERS else ModuleTrunk(model)


def users_model(spec: TrunkSpec, seed: int) -> Model:
    return Model(spec, host_weights(_users_network(spec, seed).state_dict()))


def host_weights(state: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Copies of a state dict's tensors, with floats as float32."""
    weights = {}
    for name, tensor in state.items():
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"the trunk's {name} is not a tensor, so it cannot be stored")
        if not name.endswith(_BATCH_COUNT):
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            weights[name] = tensor.detach().to("cpu", dtype).numpy().copy()
    return weights


def _load(network: nn.Module, model: Model) -> None:
    state = network.state_dict()
    check_shapes(model, {n: tuple(t.shape) for n, t in state.items() if _BATCH_COUNT not in n})
    state.update({name: torch.tensor(array) for name, array in model.weights.items()})
    network.load_state_dict(state)


def _users_network(spec: TrunkSpec, seed: int) -> nn.Module:
    """Tried on two images, which also gives lazy modules their shapes."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = user_code.build_network(spec).to("cpu", torch.float32).eval()
        with user_code.trying_images(spec), torch.no_grad():
            output = network(torch.zeros(2, 3, *spec.image_size))
    is_tensor = isinstance(output, torch.Tensor)
    user_code.check_output(spec, tuple(output.shape) if is_tensor else f"a {type(output).__name__}")
    return network.train()


def _scaled(pixels: torch.Tensor) -> torch.Tensor:
    return (pixels - layers.PIXEL_MIDPOINT) / layers.PIXEL_MIDPOINT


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
