"""Images a second of the whole face training step on one device, beside InsightFace's.

    python -m benchmarks.face_step --rec train.rec --output face_step.json

A step is the trunk's and the head's two passes, clipping the trunk at 5, and SGD with momentum.
Ours is the step of `mpsoftmax train`, from uint8 images on the host. InsightFace's is put together
from its own modules as its train_v2.py does, from images that are already on the device.

`host_ms` is how long Python takes to hand a step to an idle GPU. Where that is the whole step's
time, the rate is the processor's and not the GPU's.
"""

import argparse
import gc
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from mpsoftmax.face.data import Batch, open_dataset
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.training.inputs import Feed
from mpsoftmax.face.training.torch import TorchFaceLearner
from mpsoftmax.face.trunks.model import random_model
from mpsoftmax.run.devices import Devices

PEER_TRUNKS = {"iresnet18": "r18", "iresnet50": "r50", "iresnet100": "r100", "mobilefacenet": "mbf"}
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
LR = 0.01
HOST_STEPS = 5


def synthetic_batches(args: argparse.Namespace) -> list[Batch]:
    generator = np.random.default_rng(0)
    return [
        Batch(
            generator.integers(0, 256, (args.batch_size, 112, 112, 3), np.uint8),
            generator.integers(0, args.classes, args.batch_size),
        )
        for _ in range(8)
    ]


def measure(name: str, step: Callable[[], None], args: argparse.Namespace) -> dict:
    def host_seconds() -> float:
        start = time.perf_counter()
        step()
        issued = time.perf_counter()
        seconds(0)
        return issued - start

    def seconds(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            step()
        if ON_GPU:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    warm_up = seconds(args.steps)
    if ON_GPU:
        torch.cuda.empty_cache()
        seconds(2)
        torch.cuda.reset_peak_memory_stats()
    rates = [args.batch_size * args.steps / seconds(args.steps) for _ in range(args.rounds)]
    row = {
        "name": name,
        "images_per_second": round(statistics.median(rates), 1),
        "slowest": round(min(rates), 1),
        "fastest": round(max(rates), 1),
        "host_ms": round(1000 * statistics.median(host_seconds() for _ in range(HOST_STEPS)), 1),
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1) if ON_GPU else None,
        # The memory that CUDA graphs work in counts only as reserved.
        "reserved_gib": round(torch.cuda.max_memory_reserved() / 2**30, 1) if ON_GPU else None,
        "warm_up_seconds": round(warm_up, 1),
    }
    print(json.dumps(row), flush=True)
    return row


def insightface(args: argparse.Namespace) -> Iterator[dict]:
    sys.path.insert(0, str(args.insightface / "recognition" / "arcface_torch"))
    from backbones import get_model
    from losses import CombinedMarginLoss
    from partial_fc_v2 import PartialFC_V2

    dist.init_process_group(
        "nccl" if ON_GPU else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    with torch.device(DEVICE):
        trunk = get_model(PEER_TRUNKS[args.trunk], dropout=0.0, fp16=True, num_features=512)
    # It draws its weights on the CPU whatever the default device, which takes long.
    head = PartialFC_V2(CombinedMarginLoss(64, 1.0, 0.5, 0.0), 512, 1)
    head.weight = torch.nn.Parameter(torch.randn(args.classes, 512, device=DEVICE).mul_(0.01))
    head.num_local = args.classes
    weights = [*trunk.parameters(), *head.parameters()]
    optimizer = torch.optim.SGD(weights, lr=LR, momentum=0.9, weight_decay=5e-4)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=128, growth_interval=100)  # No skipped steps.
    batches = itertools.cycle(
        (
            torch.tensor(images, device=DEVICE).permute(0, 3, 1, 2).contiguous() / 127.5 - 1,
            torch.tensor(labels, device=DEVICE),
        )
        for images, labels in synthetic_batches(args)
    )

    def step() -> None:
        images, labels = next(batches)
        loss = head(trunk(images), labels)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(trunk.parameters(), 5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    # Its fp16 configs leave the head in float32; its head's own fp16 switch is the faster step.
    yield measure("insightface, fp16 trunk, as shipped", step, args)
    head.fp16 = True
    yield measure("insightface, fp16 trunk and head", step, args)
    dist.destroy_process_group()


def ours(args: argparse.Namespace, compiled: bool) -> Iterator[dict]:
    config = FaceConfig(
        trunk=args.trunk,
        batch_size=args.batch_size,
        steps=10**9,
        precision="mixed",
        compile=compiled,
        clip_norm=5,
    )
    devices = Devices("torch", 1, ON_GPU)
    learner = TorchFaceLearner(random_model(config.trunk_spec(), 0), args.classes, config, devices)
    queued = []

    def step(batches: list[Batch]) -> None:
        queued.append(learner.step(batches, LR))
        if len(queued) > 1 and (cause := queued.pop(0)().skipped):  # A step late, as the job does.
            raise SystemExit(f"a step was skipped: not finite in {cause}")

    name = f"mpsoftmax, {learner.precision}, {'compiled' if compiled else 'eager'} trunk"
    batches = itertools.cycle(synthetic_batches(args))
    yield measure(name, lambda: step([next(batches)]), args)
    if args.rec:
        with closing(Feed(open_dataset(args.rec), config, devices).steps(0, config.steps)) as steps:
            yield measure(f"{name}, .rec images", lambda: step(next(steps)), args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trunk", choices=PEER_TRUNKS, default="iresnet50")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--classes", type=int, default=93_431)
    parser.add_argument("--rec", help="also time our step on this data set's images")
    parser.add_argument("--insightface", type=Path, default=Path("peers/insightface"))
    parts = ["insightface", "eager", "compiled"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--steps", type=int, default=40, help="in a round, and in the warm-up")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, help="keep the results here, as JSON")
    args = parser.parse_args()
    if "insightface" in args.only and not args.insightface.is_dir():
        parser.error(f"check out github.com/deepinsight/insightface in {args.insightface}")

    torch.backends.cudnn.benchmark = True
    results = {
        "device": torch.cuda.get_device_name() if ON_GPU else "cpu",
        "torch": torch.__version__,
        **{key: vars(args)[key] for key in ("trunk", "batch_size", "classes", "steps", "rounds")},
        "rows": [],
    }
    for part in args.only:
        rows = insightface(args) if part == "insightface" else ours(args, part == "compiled")
        for row in rows:
            results["rows"].append(row)
            if args.output:
                args.output.write_text(json.dumps(results, indent=2) + "\n")
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
