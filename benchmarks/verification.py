"""Time verification on a CPU: MXNet against onnxruntime, and scoring at the size of IJB-C.

OMP_NUM_THREADS=1 python -m benchmarks.verification runtimes model-symbol.json model.onnx
python -m benchmarks.verification ijb
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from mpsoftmax.face.verification import ijb
from mpsoftmax.face.verification.all_pairs import score_all_pairs
from mpsoftmax.face.verification.batches import normalised
from mpsoftmax.face.verification.ijb_files import read_ijb
from mpsoftmax.face.verification.models import open_model
from mpsoftmax.face.verification.onnx_model import onnxruntime  # With its telemetry off.

BATCH, ROUNDS = 16, 5
TEMPLATES, ENROLLED, WIDTH = 23_124, 3_531, 512


def runtimes(args: argparse.Namespace) -> None:
    """One thread each, in turns. The ONNX file is what `mpsoftmax export` made of the symbol."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(args.onnx, options, ["CPUExecutionProvider"])
    embed, image_size, _ = open_model(args.symbol)
    pixels = np.random.default_rng(0).integers(0, 256, (BATCH, 3, *image_size), np.uint8)
    feed = {session.get_inputs()[0].name: pixels.astype(np.float32) / 127.5 - 1}
    runs = {"MXNet": lambda: embed(pixels), "onnxruntime": lambda: session.run(None, feed)[0]}
    ours, theirs = (run() for run in runs.values())
    assert np.abs(ours - theirs).max() < 1e-3 * np.abs(theirs).max()
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            start = time.process_time()
            run()
            seconds[name].append(time.process_time() - start)
    for name, times in seconds.items():
        print(f"{name}: {1000 * np.median(times) / BATCH:.1f} ms of CPU time an image")


def write_stand_in(folder: Path, pairs: int) -> None:
    """One image for each template, which is never decoded, and random pairs."""
    for name in ("meta", "loose_crop"):
        (folder / name).mkdir()
    (folder / "loose_crop/0.jpg").touch()
    faces = "".join(f"0.jpg {template} 0\n" for template in range(TEMPLATES))
    (folder / "meta/ijbc_face_tid_mid.txt").write_text(faces)
    (folder / "meta/ijbc_name_5pts_score.txt").write_text(("0.jpg" + " 1" * 11 + "\n") * TEMPLATES)
    generator = np.random.default_rng(0)
    with open(folder / "meta/ijbc_template_pair_label.txt", "w") as file:
        for first in range(ENROLLED):
            others = generator.integers(ENROLLED, TEMPLATES, -(-pairs // ENROLLED)).tolist()
            file.writelines(f"{first} {x} {int(x % 800 == first % 800)}\n" for x in others)


def scoring(args: argparse.Namespace) -> None:
    """Everything but the images: reading the tables, the cosines and the TARs."""
    vectors = np.random.default_rng(0).standard_normal((TEMPLATES, WIDTH), np.float32)
    templates = normalised(vectors)
    with tempfile.TemporaryDirectory() as folder:
        write_stand_in(Path(folder), args.pairs)
        start = time.process_time()
        data = read_ijb(Path(folder))
    cosines = ijb.pair_cosines(templates, data.pairs)
    summary = ijb.summary(data, [cosines])
    seconds = time.process_time() - start
    first, second = templates[data.pairs[-1000:].T].astype(np.float64)
    assert np.allclose(cosines[-1000:], (first * second).sum(1), atol=1e-6)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{summary['pairs']} pairs: {seconds:.0f} s of CPU time, {peak:.1f} GiB at the peak")


def labelled(args: argparse.Namespace) -> None:
    """`verify --data` after the embedding, for a poor model: a good one leaves less to rank."""
    generator, labels = np.random.default_rng(0), np.arange(args.images) % args.people
    views = generator.standard_normal((2, args.images, WIDTH), np.float32)
    views += 0.2 * generator.standard_normal((args.people, WIDTH), np.float32)[labels]
    views = normalised(views)
    start, cpu = time.perf_counter(), time.process_time()
    print(score_all_pairs(views, labels).summary([1e-3]))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    seconds = f"{time.perf_counter() - start:.0f} s, {time.process_time() - cpu:.0f} s of CPU time"
    print(f"{seconds}, {peak:.1f} GiB at the peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("labelled")
    command.add_argument("--images", type=int, default=50_000)
    command.add_argument("--people", type=int, default=1000)
    command.set_defaults(run=labelled)
    command = commands.add_parser("runtimes", help="time one model in both runtimes")
    command.add_argument("symbol", type=Path)
    command.add_argument("onnx")
    command.set_defaults(run=runtimes)
    command = commands.add_parser("ijb", help="score a stand-in of IJB-C's size")
    command.add_argument("--pairs", type=int, default=15_000_000)
    command.set_defaults(run=scoring)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
