"""The model in PyTorch: a process for each device, with an LSTM and a shard."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpsoftmax.lm.config import LMConfig
from mpsoftmax.lm.model import EMBEDDING, LAYER_ARRAYS, Spec, Weights
from mpsoftmax.lm.text import PADDING, Split, TokenBatch
from mpsoftmax.run.devices import Devices
from mpsoftmax.run.job import Outcome
from mpsoftmax.run.torch import TorchLearner
from mpsoftmax.torch import ShardedEmbedding, ShardedSoftmaxHead


class Trunk(nn.Module):
    """gluonnlp's `StandardRNN` without its decoder."""

    def __init__(self, spec: Spec, dropout: float, head: ShardedSoftmaxHead) -> None:
        super().__init__()
        self.dropout = dropout
        self.embedding = (
            ShardedEmbedding(head) if spec.tied else nn.Embedding(len(spec.words), spec.width)
        )
        # Not one deep LSTM: cuDNN would draw its dropout, and restarts slowly at each new seed.
        self.layers = nn.ModuleList(nn.LSTM(spec.width, spec.width) for _ in range(spec.layers))

    def forward(
        self, tokens: Tensor, state: list[Tensor], dtype: torch.dtype
    ) -> tuple[Tensor, list[Tensor]]:
        """(time, streams, width) outputs, and each layer's (streams, width) hidden and cell."""
        # Autocast may give cuDNN's LSTM float16 when asked for bfloat16, with no loss scale.
        with torch.autocast(tokens.device.type, enabled=False):
            x, after = self.embedding(tokens).to(dtype), []
            for layer, hidden, cell in zip(self.layers, state[::2], state[1::2]):
                x = F.dropout(x, self.dropout, self.training)
                x, pair = _call_as(dtype, layer, x, (hidden[None].to(dtype), cell[None].to(dtype)))
                after += [part.detach()[0].float() for part in pair]
            # One mask for all times, as in gluonnlp.
            return x * F.dropout(torch.ones_like(x[0]), self.dropout, self.training), after

    def arrays(self) -> dict[str, Tensor]:
        arrays: dict[str, Tensor] = {
            f"{number}.{name}": parameter
            for number, layer in enumerate(self.layers)
            for name, parameter in zip(LAYER_ARRAYS, layer.parameters(), strict=True)
        }
        if isinstance(self.embedding, nn.Embedding):
            arrays[EMBEDDING] = self.embedding.weight
        return arrays


def _call_as(
    dtype: torch.dtype, layer: nn.Module, x: Tensor, state: tuple[Tensor, Tensor]
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    if dtype == torch.float32:
        return layer(x, state)
    weights = {name: parameter.to(dtype) for name, parameter in layer.named_parameters()}
    return torch.func.functional_call(layer, weights, (x, state))


class Learner(TorchLearner):
    clips_head = True

    def __init__(self, spec: Spec, config: LMConfig, devices: Devices) -> None:
        super().__init__(config, devices)
        self.spec, self._dtype = spec, getattr(torch, self.precision)
        self._streams = devices.shares(config.batch_size)[devices.rank]
        self._on_device = functools.cache(self._upload_split)
        head = ShardedSoftmaxHead(
            len(spec.words), spec.width, bias=True, ignore_index=PADDING, device=self.device,
            **config.head_options(),
        )  # fmt: skip
        self.carried = dict(zip(spec.state_names(), self._first_state()))
        self.train(Trunk(spec, config.dropout, head).to(self.device), head, dropout=True)

    def step(self, batches: Sequence[TokenBatch], lr: float) -> Callable[[], Outcome]:
        # An epoch's last pass is shorter, and its tokens must weigh no more than the others.
        self._tokens_per_pass = sum(batch.tokens for batch in batches) / len(batches)
        return super().step(batches, lr)

    def loss(self, batch: TokenBatch) -> Tensor:
        inputs, targets = (array[batch.times] for array in self._on_device(batch.split))
        state = list(self.carried.values()) if batch.times.start else self._first_state()
        outputs, state = self.forward(inputs, state, self._dtype)
        self.carried.update(zip(self.spec.state_names(), state))
        return self.head(outputs, targets, reduction="sum") / self._tokens_per_pass

    @torch.no_grad()
    def summed_loss(self, split: Split) -> float:
        inputs, targets = self._on_device(split)
        state, sums = self._first_state(), []
        model = nn.ModuleList([self.trunk, self.head]).eval()
        for batch in split.batches:
            outputs, state = self.trunk(inputs[batch.times], state, self._dtype)
            sums.append(self.head(outputs, targets[batch.times], reduction="none").sum())
        model.train()
        return torch.stack(sums).double().sum().item()

    def get_trunk(self) -> Weights:
        return {name: array.numpy(force=True).copy() for name, array in self.trunk.arrays().items()}

    @torch.no_grad()
    def set_trunk(self, weights: Weights) -> None:
        for name, array in self.trunk.arrays().items():
            array.copy_(torch.from_numpy(weights[name]))

    def _first_state(self) -> list[Tensor]:
        shape = (len(self._streams), self.spec.width)
        return [torch.zeros(shape, device=self.device) for _ in self.spec.state_names()]

    def _upload_split(self, split: Split) -> list[Tensor]:
        arrays = (split.inputs, split.targets)
        return [torch.from_numpy(a.take(self._streams, axis=1)).to(self.device) for a in arrays]
