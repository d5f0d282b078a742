"""`mpsoftmax verify`: score a model on pairs of faces."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from mpsoftmax.face.verification.models import open_model
from mpsoftmax.face.verification.pairs import read_pairs
from mpsoftmax.face.verification.protocol import FARS, verify


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="a run or model folder, *-symbol.json, model.pt or *.onnx")
    add("--pairs", type=Path, required=True, metavar="FILE", help="a pair list or a .bin file")
    add("--images", type=Path, metavar="DIR", help="the list's images (default: beside it)")
    add(
        "--far",
        type=float,
        nargs="+",
        action="extend",
        help=f"false accept rates at which to give the TAR (default: {' '.join(map(str, FARS))})",
    )
    add("--roc", type=Path, metavar="FILE", help="draw the ROC into a .png, .svg or .pdf file")
    add("--batch-size", type=int, default=16, metavar="N", help="default: %(default)s")
    add("--json", action="store_true", help="print the scores as one JSON object")


def run(args: argparse.Namespace) -> int:
    fars = args.far or FARS
    for far in fars:
        if not 0 <= far <= 1:
            raise ValueError(f"--far {far} is not a rate from 0 to 1")
    if args.batch_size < 1:
        raise ValueError(f"--batch-size {args.batch_size} is not positive")
    pairs = read_pairs(args.pairs, args.images)
    for note in pairs.notes:
        print(note, file=sys.stderr)
    if args.roc:
        from mpsoftmax.face.verification import plot  # Matplotlib is slow to import.

        plot.check_drawable(pairs.same, args.roc)
    embed, image_size = open_model(args.model)
    report = verify(embed, pairs, image_size, args.batch_size, progress=True)
    summary = report.summary(fars)
    print(json.dumps(summary) if args.json else _as_text(summary))
    if args.roc:
        plot.draw_roc(report, f"{args.model.absolute().name} on {args.pairs.name}", args.roc)
    return 0


def _as_text(summary: dict[str, Any]) -> str:
    different = summary["pairs"] - summary["same_pairs"]
    lines = [
        f"pairs: {summary['same_pairs']} of one person, {different} of two",
        f"accuracy: {summary['accuracy']:.4f} +- {summary['accuracy_std']:.4f}",
        f"threshold: {summary['threshold']:.3f} (squared distance)",
    ]
    for far, tar in summary["tar_at_far"].items():
        if tar is None:
            lines.append(f"TAR at FAR {far}: needs both kinds of pair")
        else:
            remark = f" (no false accept in {different})" if float(far) * different < 1 else ""
            lines.append(f"TAR at FAR {far}: {tar:.4f}{remark}")
    return "\n".join(lines)
