"""How much memory and disk a run will take, worked out without allocating any of it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from mpsoftmax.core.options import ITEM_BYTES
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.trunks.model import Model
from mpsoftmax.run.devices import Devices

_GIB = 2**30
# The fast engines' blocks, as docs/performance.md measures them: with
# the exponentials kept, and with them computed again.
_WORKSPACE, _RECOMPUTING_WORKSPACE = 0.35 * _GIB, 0.9 * _GIB
_CPU_WORKSPACE = 32 * 2**20


class HeadMemory(NamedTuple):
    """Bytes on one device."""

    state: int  # Weights and the optimizer's state.
    least: int  # What it can run in.
    taken: int  # What it uses, to save work, if the device has room.


@dataclass(frozen=True)
class Footprint:
    config: FaceConfig
    model: Model
    classes: int
    steps: int

    @property
    def _moments(self) -> int:
        """The optimizer's copies of each weight."""
        return 2 if self.config.optimizer == "adamw" else int(self.config.momentum > 0)

    @property
    def model_bytes(self) -> int:
        """Of `last` or `best`. Files hold float32, whatever the weights' type."""
        head = self.classes * self.config.sub_centers * self.config.embedding_size * 4
        return head + sum(weight.nbytes for weight in self.model.weights.values())

    @property
    def checkpoint_bytes(self) -> int:
        graph = sum(x.nbytes for x in self.model.weights.values()) * self.model.spec.has_graph
        return self.model_bytes * (1 + self._moments) + graph

    def disk(self) -> tuple[int, int]:
        """The most that the checkpoints take at one time, and the models beside them."""
        config = self.config
        intervals = filter(None, (config.verify_every, config.checkpoint_every))
        saves = 1 + sum((self.steps - 1) // every for every in intervals)
        # A checkpoint goes only once its successor is whole, and so does a model.
        checkpoints = min(saves, config.keep_checkpoints + 1)
        validates = bool(config.holdout or config.validation or config.pairs or not config.data)
        models = 1 + validates
        if checkpoints <= config.keep_checkpoints and (saves > 1 or (config.init and validates)):
            models += 1
        return checkpoints * self.checkpoint_bytes, models * self.model_bytes

    def memory(self, devices: Devices, capacity: float) -> HeadMemory:
        config, count = self.config, max(devices.total, devices.count)
        rows, width = math.ceil(self.classes / count) * config.sub_centers, config.embedding_size
        state = rows * width * ITEM_BYTES[config.weight_dtype] * (1 + self._moments)
        half = devices.on_gpu if config.precision == "mixed" else config.precision != "float32"
        item = ITEM_BYTES[config.compute_dtype or ("float16" if half else "float32")]
        used = rows * config.sample_rate
        # To save work, the head keeps these while it has room.
        kept = used * config.batch_size * config.accumulate * item
        kept *= config.gradient_samples is None
        fast = devices.on_gpu and config.engine != "native"
        if fast and devices.framework == "torch" and config.sample_rate == 1:
            kept += rows * width * item * (item < ITEM_BYTES[config.weight_dtype])
        needed: float = state
        if devices.framework == "gluon" and (not fast or config.optimizer != "sgd"):
            needed += used * width * 4  # The gradient, which the other paths never store.
        whole = used * (config.batch_size * item + width * (item + 4))
        least = needed + min(whole, _RECOMPUTING_WORKSPACE if devices.on_gpu else _CPU_WORKSPACE)
        room = max((capacity - needed) / 2, 0)
        work = min(whole, _WORKSPACE if devices.on_gpu else _CPU_WORKSPACE)
        taken = max(needed + min(kept, room) + work, least)
        return HeadMemory(state, round(least), round(taken))
