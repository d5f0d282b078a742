"""`mpsoftmax convert`."""

import argparse
import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from mpsoftmax.convert.labels import LABEL_MAP, find_head, label_file, labels_beside, read_labels
from mpsoftmax.convert.sources import Tables, bias_file, open_source
from mpsoftmax.core import checkpoint
from mpsoftmax.core.checkpoint import Table
from mpsoftmax.run.files import replacing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        type=Path,
        help="a saved head or a run; a folder with InsightFace's files for each rank; "
        "a PyTorch checkpoint; an MXNet .params file; or a .npy matrix",
    )
    parser.add_argument(
        "destination", type=Path, help="a folder for head.load, or a .npy file for a dense matrix"
    )
    parser.add_argument(
        "--classes",
        type=int,
        help="their number: needed for padded MXNet parts, and if either side may be the classes",
    )
    parser.add_argument(
        "--weight", metavar="NAME", help="which of a checkpoint's arrays holds the class weights"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the destination")


def run(args: argparse.Namespace) -> int:
    destination = args.destination.expanduser()
    dense = destination.suffix == ".npy"
    if destination.suffix in (".npz", ".pt", ".pth", ".params", ".safetensors"):
        raise ValueError(f"cannot write a {destination.suffix} file: give a folder or a .npy file")
    labels = labels_beside(destination) if dense else destination / LABEL_MAP
    outputs = (destination, bias_file(destination)) if dense else (destination / "head.json",)
    for file in (*outputs, labels):
        if file.exists() and not args.overwrite:
            raise ValueError(f"{file} exists; pass --overwrite to replace it")
    source = args.source.expanduser()
    tables = open_source(source, args.classes, args.weight)
    classes, *centers, width = tables["weight"].shape
    names = _label_map(source, classes)
    (_write_dense if dense else _write_head)(tables, destination)
    if names is None:
        labels.unlink(missing_ok=True)
    else:
        with replacing(labels) as partial:
            partial.write_bytes(names)
    extras = [f"{count} sub-centres" for count in centers] + ["a bias"] * ("bias" in tables)
    more = f", with {' and '.join(extras)}," if extras else ""
    print(f"Wrote {classes:,} classes of width {width}{more} to {destination}")
    return 0


def _label_map(source: Path, classes: int) -> bytes | None:
    """It goes along with the weights, so that `--init-head` can still match rows by name."""
    head = find_head(source)
    file = label_file(head) if head else labels_beside(source) if source.is_file() else None
    if file is None or not file.is_file():
        return None
    read_labels(file, classes)
    return file.read_bytes()


def _write_head(tables: Tables, folder: Path) -> None:
    existed = folder.exists()
    try:
        checkpoint.save(folder, "head", tables)
    except BaseException:
        if not existed:
            shutil.rmtree(folder, ignore_errors=True)
        raise


def _write_dense(tables: Tables, file: Path) -> None:
    with ExitStack() as stack:
        for name, path in (("weight", file), ("bias", bias_file(file))):
            if name in tables:
                _write_array(tables[name], stack.enter_context(replacing(path)))
    if "bias" not in tables:
        bias_file(file).unlink(missing_ok=True)


def _write_array(table: Table, file: Path) -> None:
    header = {"descr": "<f4", "fortran_order": False, "shape": table.shape}
    with file.open("wb") as stream:
        np.lib.format.write_array_header_1_0(stream, header)
        start = stream.tell()
        for rows, block in table.chunks:
            stream.seek(start + rows.start * block[0].nbytes)
            stream.write(np.ascontiguousarray(block, "<f4").data)
