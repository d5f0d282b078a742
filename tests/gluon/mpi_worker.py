"""Scenarios that run in one process with 8 contexts, or under `mpiexec` in two.

`python -m tests.gluon.mpi_worker FOLDER` pickles each one's result to FOLDER/RANK.pickle.
"""

import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mpsoftmax import AdaFace, ArcFace, ShardedEmbedding, ShardedSoftmaxHead, ShardedTrainer
from mpsoftmax.gluon import buckets
from mpsoftmax.gluon.compat import mx
from tests.gluon.models import BATCH, CLASSES, WIDTH, HalfTrunk, Model, batch, nn, normed_trunk

UNEQUAL = [2, 7, 3, 2, 5, 4, 6, 3]
SGD = {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.01}


@dataclass
class Place:
    """Which of the 8 devices this process has."""

    folder: Path
    comm: Any = None
    rank: int = 0
    devices: range = range(8)

    def model(self, *args, **options):
        return Model(len(self.devices), *args, comm=self.comm, **options)

    def part(self, x, y, sizes=UNEQUAL):
        first, stop = self.devices.start, self.devices.stop
        rows = slice(sum(sizes[:first]), sum(sizes[:stop]))
        return x[rows], y[rows], sizes[first:stop]

    def train(self, model, steps, sizes=UNEQUAL, max_norm=None):
        """A result: `parts` to be joined over the processes, and what each has `whole`."""
        rows, norms = [], []
        for step in steps:
            rows.append(model.backward(*self.part(*batch(step), sizes)))
            model.trainer.allreduce_grads()
            if max_norm:
                norms.append(model.trainer.clip_grad_norm(max_norm).asnumpy())
            model.trainer.update(BATCH)
        parameters = model.trunk.collect_params().values()
        copies = [np.stack([a.asnumpy() for a in p.list_data()]) for p in parameters]
        return {"parts": rows + copies, "whole": [model.head.get_weight(), *norms]}


def sgd_with_clipping_and_batch_norm(place):
    model = place.model("sgd", SGD, trunk=normed_trunk, margin=ArcFace(scale=8))
    model.trunk.hybridize()
    return place.train(model, range(3), [4] * 8, max_norm=5)


def lamb_with_a_bias_and_smoothing(place):
    model = place.model("lamb", {"learning_rate": 0.05}, use_bias=True, label_smoothing=0.1)
    result = place.train(model, range(2))
    result["whole"].append(model.head.get_bias())
    return result


def several_labels_with_draws(place):
    model = place.model("sgd", SGD, gradient_samples=2)
    x, y, sizes = place.part(*batch(0))
    with mx.autograd.record():
        scores = model.head.scores(model.embed(x, sizes), model.split(np.c_[y, y // 2], sizes))
        losses = [part.others - part.target.mean(1) for part in scores]
    mx.autograd.backward(losses)
    model.trainer.step(BATCH)
    return place.train(model, [1])


def lars_with_adaface(place):
    return place.train(place.model("lars", SGD, margin=AdaFace(scale=8)), range(2))


def sampled_adam(place):
    return place.train(place.model("adam", {"learning_rate": 0.05}, sample_rate=0.5), range(2))


def a_process_without_rows(place):
    model = place.model("sgd", SGD, label_smoothing=0.1)
    place.train(model, [0])
    with mx.np_shape(True):
        return place.train(model, [1, 2], [20, 0, 12, 0, 0, 0, 0, 0])


def tied_embedding_with_accumulation(place):
    model = place.model("sgd", SGD)
    embedding, trainer = ShardedEmbedding(model.head), ShardedTrainer(model.head, "sgd", SGD)
    model.head.collect_params().setattr("grad_req", "add")
    parts = []
    for step, sizes in enumerate([UNEQUAL, [0, 0, 0, 0, 0, 0, 30, 2]]):
        tokens, y, sizes = place.part(batch(step + 5)[1], batch(step)[1], sizes)
        with mx.np_shape(True):
            with mx.autograd.record():
                losses = model.head(embedding(model.split(tokens, sizes)), model.split(y, sizes))
            mx.autograd.backward(losses)
            parts.append(np.concatenate([[], *(a.asnumpy() for a in losses if a.size)]))
    trainer.step(2 * BATCH)
    return {"parts": parts, "whole": [model.head.get_weight()]}


def one_process_writes_its_weights_before_the_step(place):
    model = place.model("sgd", SGD, margin=ArcFace(scale=8), memory_budget=0)
    weight = next(iter(model.head.collect_params().values())).data()
    losses = model.backward(*place.part(*batch(0)))
    if place.rank == 0:
        weight[:] = weight[::-1] * 0.5
    model.trainer.step(BATCH)
    return {"parts": [losses], "whole": [model.head.get_weight()]}


def predictions(place):
    model, (x, y, sizes) = place.model(), place.part(*batch(0))
    xs, ys = model.embed(x, sizes), np.split(y, np.cumsum(sizes)[:-1])
    exclude = [(labels[:, None] + np.arange(1, 6)) % CLASSES for labels in ys]
    found = [*model.head.predict(xs, k=6), *model.head.predict(xs, 6, exclude)]
    found.append(model.head.label_rank(xs, ys, exclude))
    return {
        "parts": [np.concatenate([a.asnumpy() for a in arrays]) for arrays in found],
        "whole": [],
    }


def rank_0_sets_the_start(place):
    mx.random.seed(place.rank)
    ctx = [mx.cpu(i) for i in range(len(place.devices))]
    head = ShardedSoftmaxHead(CLASSES, WIDTH, ctx, comm=place.comm)
    head.initialize(mx.init.Normal(0.1))
    trunk = nn.HybridSequential()
    trunk.add(nn.Dense(4, in_units=3), nn.Dense(WIDTH))
    trunk.initialize(ctx=ctx)
    ShardedTrainer([trunk, head], "sgd")
    with mx.autograd.record():
        output = trunk(mx.nd.ones((1, 3), ctx[-1]))
    return {"parts": [], "whole": [head.get_weight(), output.asnumpy()]}


def resumed(place):
    """Both layouts save after a step, and go on from what the lone process saved."""
    model = place.model("adam", {"learning_rate": 0.05}, margin=AdaFace(scale=8))
    place.train(model, [0])
    saved = place.folder / ("alone" if place.comm is None else "together")
    model.head.save(saved)
    model.trainer.save_states(saved)
    resumed = place.model("adam", margin=AdaFace(scale=8))
    resumed.trunk.weight.set_data(model.trunk.weight.data(mx.cpu()))
    resumed.head.load(place.folder / "alone")
    resumed.trainer.load_states(place.folder / "alone")
    return place.train(resumed, [1])


SCENARIOS = [
    sgd_with_clipping_and_batch_norm,
    lamb_with_a_bias_and_smoothing,
    lars_with_adaface,
    sampled_adam,
    several_labels_with_draws,
    a_process_without_rows,
    tied_embedding_with_accumulation,
    one_process_writes_its_weights_before_the_step,
    predictions,
    rank_0_sets_the_start,
    resumed,
]


def skipped_step(place):
    model = place.model("sgd", SGD, trunk=normed_trunk, skip=True, margin=AdaFace())
    place.train(model, [0])
    before, (x, y) = model.everything(), batch(1)
    x[-1] = np.nan
    model.backward(*place.part(x, y))
    model.trainer.step(BATCH)
    return model.trainer.skipped, before, model.everything()


def half_gradient(place):
    model = place.model("sgd", {"multi_precision": True}, trunk=HalfTrunk)
    model.trunk.cast("float16")
    model.backward(*place.part(*batch(0)))
    model.trainer.allreduce_grads()
    return model.trunk.gain.grad(model.ctx[-1]).asnumpy()


def mistakes(place):
    """What each process raises when rank 1 alone errs."""
    rank, comm, model = place.rank, place.comm, place.model()
    head, trainer, (x, y, sizes) = model.head, model.trainer, place.part(*batch(0))

    def step_with_the_local_batch_size():
        model.backward(x, y, sizes)
        trainer.step(len(x))

    def step_without_a_gradient_on_one_device():
        model.backward(x, y, sizes, objective=lambda losses: losses[rank:])
        trainer.step(BATCH)

    attempts = {
        "label": lambda: model.backward(x, y + rank * CLASSES, sizes),
        "token": lambda: ShardedEmbedding(head)(model.split(y - rank * CLASSES, sizes)),
        "arrays": lambda: head.predict(model.embed(x, sizes)[rank:]),
        "k": lambda: head.predict(model.embed(x, sizes), k=1 + rank),
        "weight": lambda: head.set_weight(np.ones((CLASSES + rank, WIDTH))),
        "classes": lambda: ShardedSoftmaxHead(9 + rank, 2, comm=comm),
        "option": lambda: ShardedSoftmaxHead(9, 2, sample_rate=1 + rank, comm=comm),
        "optimizer": lambda: ShardedTrainer(head, ["sgd", "nadam"][rank]),
        "comm": lambda: ShardedTrainer(ShardedSoftmaxHead(9, 2), "sgd", comm=comm),
        "states": lambda: trainer.load_states(place.folder / "absent"),
        "order": lambda: head.get_weight() if rank else head.predict(model.embed(x, sizes)),
        "file": lambda: head.save_parameters(str(place.folder / "head.params")),
        "symbol": lambda: head.symbol(mx.sym.var("x"), mx.sym.var("y")),
        "stale": step_without_a_gradient_on_one_device,
        "batch": step_with_the_local_batch_size,
    }
    raised, before = {}, head.get_weight()
    for name, attempt in attempts.items():
        try:
            attempt()
        except (ValueError, RuntimeError, UserWarning) as error:
            raised[name] = f"{type(error).__name__}: {error}"
    return raised, np.array_equal(head.get_weight(), before)


def main():
    from mpi4py import MPI

    from tests import gpu_guard

    gpu_guard.install(type("Patcher", (), {"setattr": staticmethod(setattr)}))
    buckets.BUCKET_BYTES = 64
    comm, folder = MPI.COMM_WORLD, Path(sys.argv[1])
    halves = Place(folder, comm, comm.rank, [range(4), range(4, 8)][comm.rank])
    uneven = Place(folder, comm, comm.rank, [range(7), range(7, 8)][comm.rank])
    results = {f.__name__: f(halves) for f in (*SCENARIOS, skipped_step, half_gradient, mistakes)}
    results["uneven"] = lamb_with_a_bias_and_smoothing(uneven)
    (folder / f"{comm.rank}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main()
