"""A small model that trains on any devices and processes. It loads no torch: workers use it."""

import numpy as np

from mpsoftmax import ShardedSoftmaxHead, ShardedTrainer
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.updater import leaves

nn = mx.gluon.nn
CLASSES, WIDTH, FEATURES, BATCH = 37, 6, 5, 32


def batch(step):
    rng = np.random.default_rng([1, step])
    return rng.normal(size=(BATCH, FEATURES)).astype("float32"), rng.integers(CLASSES, size=BATCH)


def start(*shape):
    return np.random.default_rng(shape).normal(0, 0.5, shape).astype("float32")


def linear_trunk(ctx):
    trunk = nn.Dense(WIDTH, in_units=FEATURES, use_bias=False)
    trunk.initialize(ctx=ctx)
    trunk.weight.set_data(mx.nd.array(start(WIDTH, FEATURES)))
    return trunk


def normed_trunk(ctx):
    """Its BatchNorm learns its shape in the first forward pass."""
    trunk = nn.HybridSequential()
    trunk.add(linear_trunk(ctx), nn.BatchNorm())
    trunk[1].initialize(ctx=ctx)
    return trunk


class HalfTrunk(nn.HybridBlock):
    """A stand-in for float16 layers, of which a CPU has only the elementwise ones."""

    def __init__(self, ctx, dtype="float16"):
        super().__init__()
        self._dtype = dtype
        self.gain = self.params.get("gain", shape=(1, WIDTH), init="ones")
        self.initialize(ctx=ctx)

    def hybrid_forward(self, F, x, gain):
        x = F.cast(F.concat(x, F.slice_axis(x, 1, 0, 1), dim=1), self._dtype)
        return F.broadcast_mul(x, F.cast(gain, self._dtype))


class Model:
    def __init__(
        self, devices, optimizer="sgd", settings=None, *, trunk=linear_trunk, skip=False, **options
    ):
        self.ctx = [mx.cpu(i) for i in range(devices)]
        self.trunk = trunk(self.ctx)
        self.head = ShardedSoftmaxHead(CLASSES, WIDTH, self.ctx, **{"seed": 3, **options})
        self.head.initialize()
        self.head.set_weight(start(CLASSES, WIDTH))
        if options.get("use_bias"):
            self.head.set_bias(start(CLASSES))
        self.trainer = ShardedTrainer(
            [self.trunk, self.head], optimizer, settings, skip_nonfinite=skip
        )

    def split(self, array, sizes=None):
        parts = np.array_split(array, len(self.ctx) if sizes is None else np.cumsum(sizes)[:-1])
        return [mx.nd.array(part, ctx, array.dtype) for part, ctx in zip(parts, self.ctx)]

    def embed(self, x, sizes=None):
        return [
            self.trunk(part) if part.size else mx.nd.zeros((0, WIDTH), part.context)
            for part in self.split(x, sizes)
        ]

    def backward(self, x, y, sizes=None, objective=lambda losses: losses):
        with mx.autograd.record():
            losses = self.head(self.embed(x, sizes), self.split(y, sizes))
            scaled = objective(losses)
        mx.autograd.backward(scaled)
        return np.concatenate([[], *(part.asnumpy() for part in losses if part.size)])

    def train(self, steps):
        for step in steps:
            self.backward(*batch(step))
            self.trainer.step(BATCH)
        return self

    def trunk_values(self):
        parameters = self.trunk.collect_params().values()
        return [array.asnumpy() for p in parameters for array in p.list_data()]

    def everything(self):
        """All that a step may change."""
        trainer, shards = self.trainer, self.trainer._shards
        values = self.trunk_values()
        values += [p.data().asnumpy() for p in self.head.collect_params().values()]
        for p in shards.indices:
            values += [p.holder.shard.ops.host(array) for array in leaves(shards.state(p))]
        for updater in trainer._updaters:
            values += [array.asnumpy() for array in leaves(list(updater.states.values()))]
        counts = trainer.optimizer._all_index_update_counts
        return [*values, trainer.optimizer.num_update, {k: dict(v) for k, v in counts.items()}]
