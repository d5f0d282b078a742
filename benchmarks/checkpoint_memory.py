"""Extra host memory and time for saving, loading and exporting a head.

    python -m benchmarks.checkpoint_memory --gib 10 --framework torch --folder /big/disk

"Extra" is the peak resident size during the call, less the resident size before it. The weights
are in host memory too unless PyTorch has a GPU. It needs Linux, whose peak can be reset.
"""

import argparse
import json
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from mpsoftmax import cli

WIDTH, CONTEXTS, BATCH = 512, 8, 16
Calls = dict[str, Callable[[], object]]


def resident_gib(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


def measure(name: str, call: Callable[[], object]) -> dict:
    Path("/proc/self/clear_refs").write_text("5")
    before, start = resident_gib("VmRSS"), time.perf_counter()
    call()
    row = {
        "name": name,
        "extra_gib": round(resident_gib("VmHWM") - before, 3),
        "seconds": round(time.perf_counter() - start, 1),
    }
    print(json.dumps(row), flush=True)
    return row


def gluon(classes: int, folder: Path, momentum: bool) -> Calls:
    from mpsoftmax import ShardedSoftmaxHead, ShardedTrainer
    from mpsoftmax.gluon.compat import mx

    ctx = [mx.cpu(number) for number in range(CONTEXTS)]
    head = ShardedSoftmaxHead(classes, WIDTH, ctx=ctx, sample_rate=0.001, seed=0)
    head.initialize()
    calls = {
        "head.save": lambda: head.save(folder / "head"),
        "head.load": lambda: (head.load(folder / "head"), mx.nd.waitall()),
    }
    if momentum:
        trainer = ShardedTrainer(head, "sgd", {"momentum": 0.9})
        rows = [mx.nd.ones((BATCH, WIDTH), context) for context in ctx]
        with mx.autograd.record():
            losses = head(rows, [mx.nd.zeros(BATCH, context, "int64") for context in ctx])
        mx.autograd.backward(losses)
        trainer.step(BATCH * CONTEXTS)
        calls["save_states"] = lambda: trainer.save_states(folder / "state")
        calls["load_states"] = lambda: (trainer.load_states(folder / "state"), mx.nd.waitall())
    mx.nd.waitall()
    return calls


def pytorch(classes: int, folder: Path, momentum: bool) -> Calls:
    import torch

    from mpsoftmax.torch import ShardedSoftmaxHead, ShardSGD, load_optimizer, save_optimizer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    head = ShardedSoftmaxHead(classes, WIDTH, sample_rate=0.001, seed=0, device=device)
    calls = {
        "head.save": lambda: head.save(folder / "head"),
        "head.load": lambda: head.load(folder / "head"),
    }
    if momentum:
        optimizer = ShardSGD(head, lr=0.1, momentum=0.9)
        head(torch.ones(BATCH, WIDTH, device=device), torch.arange(BATCH, device=device)).backward()
        optimizer.step()
        calls["save_optimizer"] = lambda: save_optimizer(head, optimizer, folder / "state")
        calls["load_optimizer"] = lambda: load_optimizer(head, optimizer, folder / "state")
    return calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gib", type=float, default=10, help="size of the weight")
    parser.add_argument("--framework", choices=("gluon", "torch"), default="gluon")
    parser.add_argument("--momentum", action="store_true", help="also SGD's state, as big again")
    parser.add_argument("--convert", action="store_true", help="also export a dense matrix")
    parser.add_argument("--folder", help="where to write (default: the temporary folder)")
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    args = parser.parse_args()

    classes = int(args.gib * 2**30) // (4 * WIDTH)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        build = gluon if args.framework == "gluon" else pytorch
        calls = build(classes, Path(folder), args.momentum)
        if args.convert:
            calls["convert"] = lambda: cli.main(["convert", folder, f"{folder}/dense.npy"])
        rows = [measure(name, call) for name, call in calls.items()]
    if args.output:
        results = {"framework": args.framework, "classes": classes, "width": WIDTH, "rows": rows}
        args.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
