"""The whole face training step on `mx.gpu` contexts, beside a plain Gluon loop.

    python -m benchmarks.gluon_step --rec train.rec --release DIR --output gluon_step.json

The job is the step of `mpsoftmax train`. The user's loop has a hybridized trunk, our head and a
`ShardedTrainer` that clips and skips non-finite steps. The plain loop has the same trunk, a dense
head on each context and a `gluon.Trainer`, and neither clips nor skips.

One Python thread drives all the GPUs, so its own time for a step bounds their rate. That time is
taken with few images on each of 8 contexts, and the rate with a full batch on one.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mpsoftmax import ShardedSoftmaxHead, ShardedTrainer
from mpsoftmax.face.data import Batch, open_dataset
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.training.gluon import GluonFaceLearner
from mpsoftmax.face.training.inputs import Feed
from mpsoftmax.face.trunks.gluon import build_trunk
from mpsoftmax.face.trunks.model import is_statistic, random_model
from mpsoftmax.gluon.compat import mx
from mpsoftmax.run.devices import Devices

CLIP, LR, WIDTH = 5, 0.01, 512
# The check's rate is high, so that float16 weights can show its one step.
CHECK_LR, ERROR_LIMIT = 10, 0.05
Step = Callable[[Batch, float], None]


class Setting:
    def __init__(self, args: argparse.Namespace, contexts: int, images: int) -> None:
        self.ctx, self.classes = [mx.gpu(n) for n in range(contexts)], args.classes
        self.size, self.devices = contexts * images, Devices("gluon", contexts, True)
        self.config = FaceConfig(
            trunk=args.trunk, batch_size=self.size, steps=10**9, precision="mixed", clip_norm=CLIP
        )
        self.model = random_model(self.config.trunk_spec(), 0)
        self.sgd = {"momentum": 0.9, "wd": self.config.weight_decay, "multi_precision": True}

    def random_batches(self) -> Iterator[Batch]:
        draw, shape = np.random.default_rng(0).integers, (self.size, 112, 112, 3)
        return itertools.cycle(
            [
                Batch(draw(0, 256, shape, np.uint8), draw(0, self.classes, self.size))
                for _ in range(4)
            ]
        )

    def split(self, array: np.ndarray) -> list[Any]:
        parts = np.array_split(array, len(self.ctx))
        return [mx.nd.array(part, ctx, array.dtype) for part, ctx in zip(parts, self.ctx)]

    def trunk(self) -> Any:
        trunk = build_trunk(self.model, self.ctx)
        for scale in trunk.collect_params(".*gamma").values():
            # As a user's own trunk has it, from `BatchNorm(scale=False)`.
            scale._differentiable = scale.grad_req != "null"
        trunk.cast("float16")
        trunk.hybridize(static_alloc=True, static_shape=True)
        return trunk

    def head(self) -> Any:
        head = ShardedSoftmaxHead(self.classes, WIDTH, self.ctx, **self.config.head_options())
        head.initialize()
        return head

    def backward(self, trunk: Any, head: Callable[..., list[Any]], batch: Batch) -> None:
        pixels = [x.transpose((0, 3, 1, 2)).astype("float16") for x in self.split(batch.images)]
        labels = self.split(batch.labels.astype(np.int32))
        with mx.autograd.record():
            losses = head([trunk(x) for x in pixels], labels)
        mx.autograd.backward(losses)


def job(setting: Setting) -> tuple[Step, Callable[[], Any]]:
    learner = GluonFaceLearner(setting.model, setting.classes, setting.config, setting.devices)
    queued = []

    def step(batch: Batch, lr: float) -> None:
        queued.append(learner.step([batch], lr))
        if len(queued) > 1 and (cause := queued.pop(0)().skipped):  # A step late, as the job does.
            raise SystemExit(f"a step was skipped: not finite in {cause}")

    return step, learner.model


def users_loop(setting: Setting) -> tuple[Step, Callable[[], Any]]:
    trunk, head = setting.trunk(), setting.head()
    trainer = ShardedTrainer([trunk, head], "sgd", setting.sgd, skip_nonfinite=True)

    def step(batch: Batch, lr: float) -> None:
        setting.backward(trunk, head, batch)
        trainer.set_learning_rate(lr)
        trainer.allreduce_grads()
        trainer.clip_grad_norm(CLIP * setting.size, shards=False)
        trainer.update(setting.size)
        if trainer.skipped:
            raise SystemExit(f"a step was skipped: not finite in {trainer.skipped}")

    return step, trunk.to_model


def plain_loop(setting: Setting) -> tuple[Step, None]:
    dense = mx.gluon.nn.Dense(setting.classes, use_bias=False, in_units=WIDTH, dtype="float16")
    dense.initialize(mx.init.Normal(0.01), setting.ctx)
    dense.hybridize()
    trunk, loss = setting.trunk(), mx.gluon.loss.SoftmaxCrossEntropyLoss()
    parameters = [*trunk.collect_params().values(), dense.weight]
    trainer = mx.gluon.Trainer(parameters, "sgd", setting.sgd | {"learning_rate": 1e-4})

    def head(embeddings: list[Any], labels: list[Any]) -> list[Any]:
        pairs = zip(embeddings, labels)
        return [loss(dense(x).astype("float32"), y.astype("float32")) for x, y in pairs]

    def step(batch: Batch, lr: float) -> None:
        setting.backward(trunk, head, batch)
        trainer.step(setting.size)

    return step, None


def head_alone(setting: Setting) -> tuple[Step, None]:
    head, labels = setting.head(), setting.split(next(setting.random_batches()).labels)
    trainer = ShardedTrainer(head, "sgd", setting.sgd)
    xs = setting.split(np.random.default_rng(0).normal(size=(setting.size, WIDTH)).astype("f2"))
    for x in xs:
        x.attach_grad()

    def step(batch: Batch, lr: float) -> None:
        with mx.autograd.record():
            losses = head(xs, labels)
        mx.autograd.backward(losses)
        trainer.step(setting.size)

    return step, None


LOOPS = {"job": job, "user's loop": users_loop, "plain loop": plain_loop, "head": head_alone}


def check(setting: Setting) -> dict:
    """The trunk's first step, against autograd's gradients summed, clipped and applied in float64.

    benchmarks.gluon_gpu checks the head itself.
    """
    trunk, batch = setting.trunk(), next(setting.random_batches())
    setting.backward(trunk, setting.head(), batch)
    gradients = {
        name: np.sum([g.asnumpy() for g in p.list_grad()], 0, np.float64) / setting.size
        for name, p in trunk._stored_parameters().items()
        if p.grad_req != "null"
    }
    first = trunk.to_model().weights
    assert not any(map(is_statistic, gradients))

    def joined(arrays: dict[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([arrays[name] for name in gradients], axis=None, dtype=np.float64)

    gradient = joined(gradients)
    gradient *= min(CLIP / np.linalg.norm(gradient), 1)
    expected, errors = -CHECK_LR * (gradient + setting.sgd["wd"] * joined(first)), {}
    for name in ("job", "user's loop"):
        step, model = LOOPS[name](setting)
        step(batch, CHECK_LR)
        wrong = joined(model().weights) - joined(first) - expected
        errors[name] = float(f"{np.linalg.norm(wrong) / np.linalg.norm(expected):.1e}")
    if not all(error < ERROR_LIMIT for error in errors.values()):
        raise SystemExit(f"the first step is wrong: relative errors {errors}")
    return {"errors": errors}


def measure(name: str, setting: Setting, args: argparse.Namespace, rec: str | None) -> dict:
    step, batches = LOOPS[name](setting)[0], setting.random_batches()
    if rec:
        feed = Feed(open_dataset(rec), setting.config, setting.devices)
        batches = (batch for (batch,) in feed.steps(0, setting.config.steps))

    def run() -> tuple[float, float]:
        wall, thread = time.perf_counter(), time.thread_time()
        for batch in itertools.islice(batches, args.steps):
            step(batch, LR)
        thread = time.thread_time() - thread
        mx.nd.waitall()
        return (time.perf_counter() - wall) / args.steps, thread / args.steps

    run()
    walls, threads = zip(*(run() for _ in range(args.rounds)))
    return {
        "images_per_second": round(setting.size / statistics.median(walls)),
        "python_thread_ms": round(1e3 * statistics.median(threads), 1),
        "python_thread_range_ms": [round(1e3 * f(threads), 1) for f in (min, max)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--trunk", default="iresnet50")
    parser.add_argument("--classes", type=int, default=93_431)
    parser.add_argument("--rec", help="the images of the rows with one context; else random ones")
    parser.add_argument("--release", type=Path, help="a checkout of a release to time as well")
    parser.add_argument("--steps", type=int, default=10, help="in a round, and in the warm-up")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rows", nargs="+", metavar="LOOP:CONTEXTSxIMAGES", help="only these")
    parser.add_argument("--output", type=Path, help="JSON file for the figures")
    args = parser.parse_args()
    if args.rows:
        for row in args.rows:
            name, _, size = row.partition(":")
            setting = Setting(args, *map(int, size.split("x")))
            rec = args.rec if len(setting.ctx) == 1 else None
            found = check(setting) if name == "check" else measure(name, setting, args, rec)
            print(json.dumps({"loop": name, "size": size, **found}), flush=True)
        return

    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", "--id=0"]
    results = {"card": subprocess.check_output(query, text=True).strip(), "mxnet": mx.__version__}
    results |= {"trunk": args.trunk, "classes": args.classes, "rows": []}
    # The job changes one of MXNet's settings for its process, so it goes last.
    ours = ["plain loop:1x128", "plain loop:8x8", "user's loop:8x8", "head:8x8", "job:8x8"]
    here = Path(__file__).parents[1]
    runs = [("this", here, ["check:3x8"]), ("this", here, [*ours, "job:1x128"])]
    if args.release:
        theirs = ["plain loop:1x128", "head:8x8", "job:8x8", "job:1x128"]
        runs.append(("release", args.release, theirs))
    for version, folder, rows in runs:
        path = os.pathsep.join([str(folder.resolve()), *sys.path[1:]])
        # As a script, so that this folder's package does not come first.
        command = [sys.executable, __file__, *sys.argv[1:], "--rows", *rows]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, env=os.environ | {"PYTHONPATH": path}
        ) as child:
            for line in child.stdout or ():
                results["rows"].append({"version": version, **json.loads(line)})
                print(results["rows"][-1], flush=True)
        if args.output:
            args.output.write_text(json.dumps(results, indent=1) + "\n")
        if child.returncode:
            raise SystemExit(child.returncode)


if __name__ == "__main__":
    main()
