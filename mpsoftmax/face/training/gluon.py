"""The face job's forward pass in Gluon."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpsoftmax import ShardedSoftmaxHead
from mpsoftmax.core.team import raise_on_all_ranks
from mpsoftmax.face.data import Batch
from mpsoftmax.face.training.accuracy import ACCURACY, accuracy, rows_judged
from mpsoftmax.face.training.bound_trunk import BoundTrunk
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.trunks.architectures import Kind
from mpsoftmax.face.trunks.gluon import build_trunk, embedder
from mpsoftmax.face.trunks.model import Embed, Model
from mpsoftmax.face.trunks.store import save_model
from mpsoftmax.gluon.compat import mx
from mpsoftmax.run.devices import Devices
from mpsoftmax.run.gluon import GluonLearner


class _SentBatch(NamedTuple):
    """Each field has an array for each context."""

    host_pixels: list[Any]  # Views of the batch, which must outlive the copies from them.
    pixels: list[Any]
    labels: list[np.ndarray]


class GluonFaceLearner(GluonLearner):
    binds_trunk = True

    def __init__(
        self, model: Model, num_classes: int, config: FaceConfig, devices: Devices
    ) -> None:
        super().__init__(config, devices)
        options = {"ctx": self.ctx, "comm": self.comm, **config.head_options()}
        head = ShardedSoftmaxHead(num_classes, model.spec.embedding_size, **options)
        head.initialize()
        trunk = build_trunk(model, self.ctx)
        if self.precision == "float16":
            trunk.cast("float16")
        self.train(trunk, head, dropout=model.spec.kind is not Kind.LAYERS)
        self._bound: list[BoundTrunk] = []

    def send(self, batch: Batch) -> _SentBatch:
        images, labels = (np.array_split(array, len(self.ctx)) for array in batch)
        # `nd.array` would copy them, and then wait behind the step that is running.
        on_host = [mx.nd.from_numpy(np.ascontiguousarray(part)) for part in images]
        return _SentBatch(on_host, [x.copyto(ctx) for x, ctx in zip(on_host, self.ctx)], labels)

    def losses(self, batch: _SentBatch) -> list[Any]:
        with mx.autograd.pause():
            if not self._bound:  # All of a run's batches have one shape.
                self._bound = [BoundTrunk(self.trunk, x, self.precision) for x in batch.pixels]
            embeddings = [trunk.forward(x) for trunk, x in zip(self._bound, batch.pixels)]
            if self.figures is not None and ACCURACY not in self.figures:
                rows = rows_judged(self._devices)
                found = self.head.predict([x[: min(rows, len(x))] for x in embeddings])[0]
                self.figures[ACCURACY] = lambda: accuracy(
                    [x.asnumpy() for x in found], batch.labels, self._devices
                )
        return self.head(embeddings, batch.labels)

    def backward(self, losses: list[Any]) -> None:
        super().backward(losses)
        for trunk in self._bound:
            trunk.backward()

    def save(self, directory: Path) -> None:
        super().save(directory)
        if self.trunk.spec.kind is Kind.SYMBOL:  # Resuming needs the graph, which no key describes.
            leads, team = self._devices.rank == 0, self._devices.team
            raise_on_all_ranks(team, lambda: save_model(self.model(), directory) if leads else None)

    def model(self) -> Model:
        return self.trunk.to_model()

    def embedder(self, model: Model) -> Embed:
        return embedder(model, self.ctx[0])
