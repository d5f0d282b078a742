"""`mpsoftmax convert`."""

import argparse
from pathlib import Path

import numpy as np

from mpsoftmax.convert.labels import find_head, labels_beside, names_of
from mpsoftmax.convert.sources import Tables, bias_file, open_source
from mpsoftmax.core import checkpoint
from mpsoftmax.core.checkpoint import Table
from mpsoftmax.run.class_names import ClassNames
from mpsoftmax.run.files import existing, refuse_own_input, replacing_all
from mpsoftmax.run.folder import LABEL_MAP

_MANIFEST = "head.json"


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
    if dense:
        folder, main, labels = destination.parent, destination.name, labels_beside(destination)
        old = outputs = [destination, bias_file(destination), labels]
    else:
        folder, main, labels = destination, _MANIFEST, destination / LABEL_MAP
        old = [*checkpoint.files_of(destination, "head"), labels]
        outputs = [destination / main, labels]
    source = args.source.expanduser()
    head = find_head(source)
    inputs = [head / _MANIFEST] if head else [source, *_companions(source)]
    refuse_own_input(inputs, old, "choose another destination")
    if not args.overwrite and (taken := existing(folder, main, outputs)):
        raise ValueError(f"{taken} exists; pass --overwrite to replace it")
    tables = open_source(source, args.classes, args.weight)
    classes, *centers, width = tables["weight"].shape
    names = names_of(head, classes) if head else _names_beside(source, classes)
    is_new = not folder.exists()
    try:
        with replacing_all(folder, main, old) as draft:
            if dense:
                _write_dense(tables, draft / main)
            else:
                checkpoint.save(draft, "head", tables)
            if names:  # So that --init-head can still match rows by name.
                names.save(draft / labels.name)
    finally:
        if is_new and folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
    extras = [f"{count} sub-centres" for count in centers] + ["a bias"] * ("bias" in tables)
    more = f", with {' and '.join(extras)}," if extras else ""
    origin = f" from {head}" if head not in (None, source) else ""
    print(f"Wrote {classes:,} classes of width {width}{more}{origin} to {destination}")
    return 0


def _companions(source: Path) -> list[Path]:
    return [bias_file(source), labels_beside(source)] if source.suffix == ".npy" else []


def _names_beside(source: Path, classes: int) -> ClassNames | None:
    is_named = source.is_file() and labels_beside(source).is_file()
    return ClassNames.read(labels_beside(source), classes) if is_named else None


def _write_dense(tables: Tables, file: Path) -> None:
    for name, path in (("weight", file), ("bias", bias_file(file))):
        if name in tables:
            _write_array(tables[name], path)


def _write_array(table: Table, file: Path) -> None:
    header = {"descr": "<f4", "fortran_order": False, "shape": table.shape}
    with file.open("wb") as stream:
        np.lib.format.write_array_header_1_0(stream, header)
        start = stream.tell()
        for rows, block in table.chunks:
            stream.seek(start + rows.start * block[0].nbytes)
            stream.write(np.ascontiguousarray(block, "<f4").data)
