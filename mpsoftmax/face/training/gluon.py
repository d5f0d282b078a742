"""The face job's forward pass in Gluon."""

from typing import Any

from mpsoftmax import ShardedSoftmaxHead
from mpsoftmax.face.data import Batch
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.trunks.gluon import Trunk
from mpsoftmax.face.trunks.model import Embed, Model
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
        trunk = Trunk(model, self.ctx)
        if self.precision == "float16":
            # Gluon sums the rows' gradients, so the batch size is already the loss scale.
            trunk.cast("float16")
        trunk.hybridize(static_alloc=True, static_shape=True)
        self.train(trunk, head)

    def losses(self, batch: Batch) -> list[Any]:
        pixels = [
            x.transpose((0, 3, 1, 2)).astype(self.precision) for x in self.split(batch.images)
        ]
        return self.head([self.trunk(x) for x in pixels], self.split(batch.labels))

    def model(self) -> Model:
        return self.trunk.to_model()

    def embedder(self, model: Model) -> Embed:
        return Trunk(model, self.ctx[:1]).embed
