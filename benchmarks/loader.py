"""Measure the loader's rate, and what it costs to open a very large data set.

    python -m benchmarks.loader rate DATA --workers 1 8 16
    python -m benchmarks.loader open --records 10000000

Each result is a line of JSON. Scratch files go to the temporary folder and are removed.
"""

import argparse
import json
import logging
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing, redirect_stdout
from itertools import islice
from pathlib import Path

import numpy as np
import PIL

from mpsoftmax import cli
from mpsoftmax.face.data import Dataset, Loader, open_dataset
from mpsoftmax.face.data.recordio import encode_record

REPEATS = 3
IMAGES_PER_CLASS = 50


def report(**figures: object) -> None:
    print(json.dumps(figures), flush=True)


def measure_rate(dataset: Dataset, workers: int, batch_size: int, seconds: float) -> None:
    loader = Loader(dataset, batch_size, 112, workers=workers, drop_last=True)
    rates, steps = [], 0
    with closing(loader.batches(0, sys.maxsize)) as batches:
        # Start every worker and use up what was prefetched meanwhile.
        for _ in islice(batches, 4 * workers + 1):
            pass
        cpu_start = time.process_time()
        for _ in range(REPEATS):
            start, images = time.perf_counter(), 0
            while time.perf_counter() - start < seconds / REPEATS:
                images += len(next(batches).labels)
                steps += 1
            rates.append(round(images / (time.perf_counter() - start)))
        cpu = time.process_time() - cpu_start
    report(
        workers=workers,
        batch_size=batch_size,
        images_per_second=statistics.median(rates),
        repeats=rates,
        main_cpu_ms_per_batch=round(1000 * cpu / steps, 2),
    )


def rate(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        with redirect_stdout(sys.stderr):
            if cli.main(["pack", args.data, scratch]):
                sys.exit(1)
        dataset = open_dataset(scratch)
        report(
            cores=len(os.sched_getaffinity(0)),
            python=platform.python_version(),
            pillow=PIL.__version__,
            bytes_per_record=Path(scratch, "train.rec").stat().st_size // len(dataset),
        )
        for workers in args.workers:
            measure_rate(dataset, workers, args.batch_size, args.seconds)


def write_stand_in(path: Path, records: int) -> None:
    """A shuffled data set with gaps in its labels. Opening decodes nothing, so images are stubs."""
    labels = 2 * (np.random.default_rng(0).permutation(records) // IMAGES_PER_CLASS)
    if path.suffix == ".lst":
        with open(path, "w") as lines:
            for key, label in enumerate(labels.tolist()):
                lines.write(f"{key}\t{label:f}\t{label:07}/{key:09}.jpg\n")
        first = path.parent / f"{labels[0]:07}" / f"{0:09}.jpg"
        first.parent.mkdir()
        first.touch()
        return
    rows = np.tile(np.frombuffer(encode_record(0, 0, bytes(32)), "<f4"), (records, 1))
    rows[:, 3] = labels
    rows.tofile(path)
    with open(path.with_suffix(".idx"), "w") as lines:
        lines.writelines(f"{key}\t{key * rows.strides[0]}\n" for key in range(records))
    path.with_name("property").write_text(f"{labels.max() + 1},112,112\n")


def opening(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
        path = Path(folder, f"train.{args.format}")
        write_stand_in(path, args.records)
        os.chmod(folder, 0o555)
        for run in ("first scan", *["cached"] * REPEATS):
            start = time.perf_counter()
            child = subprocess.run(
                [sys.executable, "-m", "benchmarks.loader", "open-once", str(path)],
                env=os.environ | {"XDG_CACHE_HOME": cache},
                stdout=subprocess.PIPE,
                check=True,
            )
            report(
                run=run,
                read_only=not os.access(folder, os.W_OK),  # False for root, whatever the mode.
                **json.loads(child.stdout),
                process_seconds=round(time.perf_counter() - start, 2),
            )


def peak_megabytes() -> int:
    # getrusage would include the peak of the process that started this one.
    status = Path("/proc/self/status").read_text()
    return round(int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6)


def open_once(args: argparse.Namespace) -> None:
    start = time.perf_counter()
    dataset = open_dataset(args.data)
    opened, peak = time.perf_counter(), peak_megabytes()
    logging.disable()  # Every stub would be named as damaged.
    next(Loader(dataset, 128, 112, max_damaged=1).batches(0, 1))
    report(
        images=len(dataset),
        open_seconds=round(opened - start, 3),
        open_peak_mb=peak,
        first_batch_seconds=round(time.perf_counter() - opened, 2),
        first_batch_peak_mb=peak_megabytes(),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Benchmarks of the face data loader.")
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("rate", help="pack DATA as a .rec and load it")
    command.add_argument("data")
    command.add_argument("--workers", type=int, nargs="+", default=[os.cpu_count()])
    command.add_argument("--batch-size", type=int, default=256)
    command.add_argument("--seconds", type=float, default=3)
    command.set_defaults(run=rate)
    command = commands.add_parser("open", help="write a huge data set and open it")
    command.add_argument("--records", type=int, default=10_000_000)
    command.add_argument("--format", choices=["rec", "lst"], default="rec")
    command.set_defaults(run=opening)
    command = commands.add_parser("open-once", help="open DATA in this process")
    command.add_argument("data")
    command.set_defaults(run=open_once)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
