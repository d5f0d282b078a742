"""The face job's forward pass in Gluon."""

from pathlib import Path
from typing import Any

from mpsoftmax import ShardedSoftmaxHead
from mpsoftmax.core.team import raise_on_all_ranks
from mpsoftmax.face.data import Batch
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.trunks.architectures import Kind
from mpsoftmax.face.trunks.gluon import build_trunk, embedder
from mpsoftmax.face.trunks.model import Embed, Model
from mpsoftmax.face.trunks.store import save_model
from mpsoftmax.run.devices import Devices
from mpsoftmax.run.gluon import GluonLearner


class GluonFaceLearner(GluonLearner):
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
        trunk.hybridize(static_alloc=True, static_shape=True)
        self.train(trunk, head, dropout=model.spec.kind is not Kind.LAYERS)

    def losses(self, batch: Batch) -> list[Any]:
        pixels = [
            x.transpose((0, 3, 1, 2)).astype(self.precision) for x in self.split(batch.images)
        ]
        return self.head([self.trunk(x) for x in pixels], self.split(batch.labels))

    def save(self, directory: Path) -> None:
        super().save(directory)
        if self.trunk.spec.kind is Kind.SYMBOL:  # Resuming needs the graph, which no key describes.
            leads, team = self._devices.rank == 0, self._devices.team
            raise_on_all_ranks(team, lambda: save_model(self.model(), directory) if leads else None)

    def model(self) -> Model:
        return self.trunk.to_model()

    def embedder(self, model: Model) -> Embed:
        return embedder(model, self.ctx[0])
