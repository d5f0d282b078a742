"""How well `mpsoftmax clean` finds wrong labels, and how long it takes on millions of images.

python -m benchmarks.cleaning noise MODEL lfw112/images --output noise
python -m benchmarks.cleaning scale --images 5000000 --people 100000
"""

import argparse
import csv
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from mpsoftmax import cli
from mpsoftmax.face.cleaning.command import write_results
from mpsoftmax.face.data import Dataset, open_dataset
from mpsoftmax.face.data.dataset import name_array
from mpsoftmax.face.data.files import ImageFiles, Strings
from mpsoftmax.face.data.write_list import write_list
from mpsoftmax.face.embed import write_matrix
from mpsoftmax.face.verification.batches import normalised
from mpsoftmax.run.config import RunConfig
from mpsoftmax.run.devices import choose_devices


def with_noise(labels: np.ndarray, share: float) -> np.ndarray:
    """That share of the labels, changed to other people's. -1 stays."""
    generator, people = np.random.default_rng(0), np.unique(labels[labels >= 0])
    rows = np.flatnonzero(labels >= 0)
    rows, noisy = generator.permutation(rows)[: round(share * len(rows))], labels.copy()
    places = np.searchsorted(people, labels[rows]) + generator.integers(1, len(people), len(rows))
    noisy[rows] = people[places % len(people)]
    return noisy


def report(output: Path, truth: dict[str, str]) -> None:
    """`truth` has the right label of each image that was given a wrong one."""
    with open(output / "findings.csv", encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["kind"] == "wrong_label"]
    hits = [row for row in rows if row["path"] in truth]
    moved = [row["other"] == truth[row["path"]] for row in hits if row["other"]]
    print(
        f"precision {len(hits) / len(rows):.4f}, recall {len(hits) / len(truth):.4f}; "
        f"{len(moved) / len(hits):.1%} of those were moved, {np.mean(moved):.2%} of them rightly"
    )


def noise(args: argparse.Namespace) -> None:
    """Leaves `noisy-SHARE.csv`, and `clean.csv` for the last share, to train on."""
    data = open_dataset(args.data)
    names = list(map(str, data.classes))
    labels = np.where(np.bincount(data.labels)[data.labels] >= args.least, data.labels, -1)
    args.output.mkdir(parents=True, exist_ok=True)
    for share in args.shares:
        noisy, file = with_noise(labels, share), args.output / f"noisy-{share}.csv"
        write_list(file, data.images, noisy, names)
        assert not cli.main(
            ["clean", args.model, "--data", str(file), "--output", str(args.output)]
        )
        wrong = np.flatnonzero(noisy != labels)
        report(args.output, {data.images.name(row): names[labels[row]] for row in wrong})


def scale(args: argparse.Namespace) -> None:
    """All but the embedding and the thumbnails, on random vectors with 10% wrong labels."""
    generator = np.random.default_rng(0)
    labels = np.arange(args.images) * args.people // args.images
    noisy, names = with_noise(labels, 0.1), [f"person_{number}" for number in range(args.people)]
    paths = Strings.join(f"{number}.jpg" for number in range(args.images))
    data = Dataset(ImageFiles("/faces", paths), noisy, name_array(names), "list")
    centres = normalised(generator.standard_normal((args.people, args.width), np.float32))
    # Every block takes the same offsets, as drawing all of them would take longer than the test.
    offsets = 0.8 * normalised(generator.standard_normal((4096, args.width), np.float32))
    parts = (labels[start : start + len(offsets)] for start in range(0, len(labels), len(offsets)))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "embeddings.npy")
        write_matrix(file, (normalised(centres[x] + offsets[: len(x)]) for x in parts))
        start = time.perf_counter()
        devices = choose_devices(RunConfig(steps=1), cpu_will_do=True)
        embeddings = np.asarray(np.load(file, mmap_mode="r"))
        print(write_results(Path(folder), data, embeddings, {}, devices, shown=0))
        seconds = time.perf_counter() - start
        wrong = np.flatnonzero(noisy != labels)
        report(Path(folder), {data.images.name(row): names[labels[row]] for row in wrong})
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{seconds:.0f} s on {devices}; {peak:.1f} GiB at the peak, with the mapped file")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("noise")
    command.add_argument("model")
    command.add_argument("data")
    command.add_argument("--output", type=Path, required=True)
    command.add_argument("--least", type=int, default=5, help="images that a person must have")
    command.add_argument("--shares", type=float, nargs="+", default=[0.1, 0.3])
    command.set_defaults(run=noise)
    command = commands.add_parser("scale")
    for name, default in (("images", 5_000_000), ("people", 100_000), ("width", 512)):
        command.add_argument(f"--{name}", type=int, default=default)
    command.set_defaults(run=scale)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
