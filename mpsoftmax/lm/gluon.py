"""The model in Gluon: gluonnlp's vocabulary, batching and LSTM, with the head as the decoder."""

from typing import Any

import numpy as np

from mpsoftmax import ShardedEmbedding, ShardedSoftmaxHead
from mpsoftmax.gluon.compat import mx
from mpsoftmax.lm.config import LMConfig
from mpsoftmax.lm.corpus import END, UNKNOWN
from mpsoftmax.lm.model import EMBEDDING, LAYER_ARRAYS, Spec, Weights
from mpsoftmax.lm.text import PADDING, Split, TokenBatch, Vocabulary
from mpsoftmax.run.devices import Devices
from mpsoftmax.run.gluon import GluonLearner

# isort: split
import gluonnlp  # It imports MXNet, so it comes after compat.

_SPECIALS = {"unknown_token": UNKNOWN, "eos_token": END, "padding_token": None, "bos_token": None}


class GluonVocabulary(Vocabulary):
    @classmethod
    def build(cls, tokens: list[str], max_words: int, min_count: int) -> Vocabulary:
        counts = gluonnlp.data.count_tokens(tokens)
        # Its limit leaves out the two special words.
        return cls(gluonnlp.Vocab(counts, max_words - 2, min_count, **_SPECIALS).idx_to_token)

    def columns(self, tokens: list[str], count: int) -> np.ndarray:
        vocabulary = gluonnlp.Vocab(reserved_tokens=self.words[2:] or None, **_SPECIALS)
        columns = gluonnlp.data.batchify.CorpusBatchify(vocabulary, count)(tokens)
        return columns[:].asnumpy().astype(np.int64)


def _seeded_dropout(rate: float) -> Any:
    """On GPUs `nn.Dropout` uses cuDNN's generator, which `mx.random.seed` does not reach."""
    if not rate:
        return mx.gluon.contrib.nn.Identity()
    return mx.gluon.nn.HybridLambda(lambda F, x: F.Dropout(x, rate, cudnn_off=True))


class _Layers(mx.gluon.HybridBlock):
    """Not one deep LSTM, whose dropout MXNet leaves out on the CPU and does not seed on GPUs."""

    def __init__(self, count: int, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = _seeded_dropout(dropout)
        with self.name_scope():
            self.layers = [mx.gluon.rnn.LSTM(width, input_size=width) for _ in range(count)]
        for layer in self.layers:
            self.register_child(layer)

    def hybrid_forward(self, F: Any, x: Any, state: list[Any]) -> tuple[Any, list[Any]]:
        after = []
        for number, layer in enumerate(self.layers):
            if number:
                x = self.dropout(x)
            x, pair = layer(x, [part.expand_dims(0) for part in state[2 * number : 2 * number + 2]])
            after += [F.stop_gradient(part).squeeze(0) for part in pair]
        return x, after


class Trunk(gluonnlp.model.train.StandardRNN):
    """It leaves decoding to the head. With tied weights it takes the head's vectors, not words."""

    def _get_embedding(self) -> Any:
        embedding = mx.gluon.nn.HybridSequential()
        with embedding.name_scope():
            if not self._tie_weights:
                embedding.add(mx.gluon.nn.Embedding(self._vocab_size, self._embed_size))
            embedding.add(_seeded_dropout(self._dropout))
        return embedding

    def _get_encoder(self) -> Any:
        return _Layers(self._num_layers, self._hidden_size, self._dropout)

    def _get_decoder(self) -> Any:
        return mx.gluon.contrib.nn.Identity()

    def arrays(self) -> dict[str, Any]:
        arrays = {
            f"{number}.{name}": parameter
            for number, layer in enumerate(self.encoder.layers)
            for name, parameter in zip(LAYER_ARRAYS, layer.params.values(), strict=True)
        }
        return arrays if self._tie_weights else {**arrays, EMBEDDING: self.embedding[0].weight}


class Learner(GluonLearner):
    clips_head = True

    def __init__(self, spec: Spec, config: LMConfig, devices: Devices) -> None:
        if config.precision not in ("float32", "mixed"):
            raise ValueError(f"Gluon's LSTM is float32: {config.precision} needs --framework torch")
        super().__init__(config, devices)
        options = config.head_options()
        if self.precision == "float16" and config.engine != "native":
            options["compute_dtype"] = config.compute_dtype or "float16"
        self.precision = "float32"
        self.spec, shares = spec, devices.shares(config.batch_size)
        self._streams = [(shares[number], ctx) for number, ctx in zip(devices.mine, self.ctx)]
        head = ShardedSoftmaxHead(
            len(spec.words), spec.width, self.ctx, use_bias=True, ignore_index=PADDING,
            comm=self.comm, **options,
        )  # fmt: skip
        head.initialize()
        self._look_up = ShardedEmbedding(head) if spec.tied else list
        trunk = Trunk(
            "lstm", len(spec.words), spec.width, spec.width, spec.layers, config.dropout, spec.tied
        )
        trunk.initialize(ctx=self.ctx)
        trunk.hybridize()
        self._keep(self._first_states())
        self.train(trunk, head, dropout=True)

    def losses(self, batch: TokenBatch) -> list[Any]:
        carried = [list(state) for state in zip(*self.carried.values())]
        losses, states = self._pass(batch, carried if batch.times.start else self._first_states())
        self._keep(states)
        return losses

    def samples(self, batch: TokenBatch) -> int:
        return batch.tokens

    def summed_loss(self, split: Split) -> float:
        states, total = self._first_states(), 0.0
        for batch in split.batches:
            losses, states = self._pass(batch, states)
            total += sum(loss.asnumpy().sum(dtype=np.float64) for loss in losses)
        return total

    def get_trunk(self) -> Weights:
        return {name: p.data(self.ctx[0]).asnumpy() for name, p in self.trunk.arrays().items()}

    def set_trunk(self, weights: Weights) -> None:
        for name, parameter in self.trunk.arrays().items():
            parameter.set_data(mx.nd.array(weights[name]))

    def _pass(
        self, batch: TokenBatch, states: list[list[Any]]
    ) -> tuple[list[Any], list[list[Any]]]:
        """Each context's (time, streams) losses, and its LSTM state after them."""
        inputs, targets = (
            [array[batch.times, streams] for streams, _ in self._streams]
            for array in (batch.split.inputs, batch.split.targets)
        )
        inputs = [mx.nd.array(part, ctx, "int64") for part, ctx in zip(inputs, self.ctx)]
        outputs, after, *_ = zip(*map(self.trunk, self._look_up(inputs), states))
        return self.head(outputs, targets), [[part.detach() for part in state] for state in after]

    def _keep(self, states: list[list[Any]]) -> None:
        self.carried = dict(zip(self.spec.state_names(), map(list, zip(*states))))

    def _first_states(self) -> list[list[Any]]:
        return [
            [mx.nd.zeros((len(streams), self.spec.width), ctx) for _ in self.spec.state_names()]
            for streams, ctx in self._streams
        ]
