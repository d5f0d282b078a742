"""The face job's forward pass in PyTorch."""

from pathlib import Path

import torch

from mpsoftmax.face.data import Batch
from mpsoftmax.face.training.accuracy import ACCURACY, accuracy, rows_judged
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.trunks.architectures import Kind
from mpsoftmax.face.trunks.model import Embed, Model
from mpsoftmax.face.trunks.store import save_model
from mpsoftmax.face.trunks.torch import ModuleTrunk, Trunk
from mpsoftmax.run.devices import Devices
from mpsoftmax.run.torch import TorchLearner
from mpsoftmax.torch import ShardedSoftmaxHead


class TorchFaceLearner(TorchLearner):
    def __init__(
        self, model: Model, num_classes: int, config: FaceConfig, devices: Devices
    ) -> None:
        super().__init__(config, devices)
        options = config.head_options()
        options.update(device=self.device, weight_dtype=config.weight_dtype)
        head = ShardedSoftmaxHead(num_classes, model.spec.embedding_size, **options)
        kind = model.spec.kind
        self.train(
            self._placed(model),
            head,
            dropout=kind is not Kind.LAYERS,
            foreign=kind is Kind.USER_CODE,
            whole=kind is Kind.ONNX,
        )

    def _placed(self, model: Model) -> Trunk | ModuleTrunk:
        if model.spec.kind is not Kind.LAYERS:
            return ModuleTrunk(model).to(self.device)
        return Trunk(model).to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def loss(self, batch: Batch) -> torch.Tensor:
        pixels = self.upload(batch.images).permute(0, 3, 1, 2)
        embeddings = self.forward(pixels)
        if self.figures is not None and ACCURACY not in self.figures:
            found = self.head.predict(embeddings[: rows_judged(self._devices)].detach())[0]
            self.figures[ACCURACY] = lambda: accuracy(
                [found.cpu().numpy()], [batch.labels], self._devices
            )
        return self.head(embeddings, self.upload(batch.labels))

    def save(self, directory: Path) -> None:
        super().save(directory)
        if self.trunk.spec.has_graph:  # Resuming needs the graph, which no key describes.
            self._devices.on_first(lambda: save_model(self.model(), directory))

    def model(self) -> Model:
        return self.trunk.to_model()

    def embedder(self, model: Model) -> Embed:
        return self._placed(model).embed
