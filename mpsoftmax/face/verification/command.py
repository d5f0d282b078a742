"""`mpsoftmax verify`: score a model on pairs of faces."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from mpsoftmax.face.data.sweep import add_workers_argument
from mpsoftmax.face.verification import ijb, plot
from mpsoftmax.face.verification.ijb_files import read_ijb
from mpsoftmax.face.verification.models import add_model_arguments, open_named_model
from mpsoftmax.face.verification.pairs import read_pairs
from mpsoftmax.face.verification.protocol import FARS, verify
from mpsoftmax.run.files import replacing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    test_set = parser.add_mutually_exclusive_group(required=True).add_argument
    test_set("--pairs", type=Path, metavar="FILE", help="a pair list or a .bin file")
    test_set("--ijb", type=Path, metavar="DIR", help="IJB-B or IJB-C, with meta/ and loose_crop/")
    add = parser.add_argument
    add("--images", type=Path, metavar="DIR", help="the list's images (default: beside it)")
    add(
        "--far",
        type=float,
        nargs="+",
        action="extend",
        help=f"false accept rates at which to give the TAR (default: {' '.join(map(str, FARS))}; "
        f"with --ijb, {ijb.FARS[0]} to {ijb.FARS[-1]})",
    )
    add("--roc", type=Path, metavar="FILE", help="draw the ROC into a .png, .svg or .pdf file")
    add("--scores", type=Path, metavar="FILE", help="save each pair's cosine in a .npy file")
    add("--json", action="store_true", help="print the scores as one JSON object")
    add_model_arguments(parser, batch_size=16)
    add_workers_argument(parser)


def run(args: argparse.Namespace) -> int:
    for far in args.far or ():
        if not 0 <= far <= 1:
            raise ValueError(f"--far {far} is not a rate from 0 to 1")
    if args.scores and args.scores.suffix != ".npy":
        raise ValueError(f"cannot save the scores as {args.scores}: name a .npy file")
    (_verify_ijb if args.ijb else _verify_pairs)(args)
    return 0


def _verify_pairs(args: argparse.Namespace) -> None:
    pairs = read_pairs(args.pairs, args.images)
    if args.roc:
        plot.check_drawable(pairs.same, args.roc)
    embed, image_size = open_named_model(args)
    for note in pairs.notes:
        print(note, file=sys.stderr)
    report = verify(embed, pairs, image_size, args.batch_size, progress=True)
    _report(args, report.summary(args.far or FARS), 1 - report.distances / 2)
    if args.roc:
        plot.draw_roc(report, _title(args), args.roc)


def _verify_ijb(args: argparse.Namespace) -> None:
    data = read_ijb(args.ijb, args.images)
    if args.roc:
        plot.check_drawable(data.same, args.roc)
    embed, image_size = open_named_model(args)
    templates = ijb.embed_templates(embed, data, image_size, args.batch_size, args.workers)
    cosines = ijb.pair_cosines(templates, data.pairs)
    _report(args, ijb.summary(data, cosines, args.far or ijb.FARS), cosines)
    if args.roc:
        plot.draw_curve(-cosines, data.same, _title(args), args.roc)


def _title(args: argparse.Namespace) -> str:
    return f"{args.model.absolute().name} on {(args.pairs or args.ijb).absolute().name}"


def _report(args: argparse.Namespace, summary: dict[str, Any], cosines: np.ndarray) -> None:
    print(json.dumps(summary) if args.json else _as_text(summary))
    if args.scores:
        with replacing(args.scores) as partial, partial.open("wb") as file:
            np.save(file, cosines)


def _as_text(summary: dict[str, Any]) -> str:
    different = summary["pairs"] - summary["same_pairs"]
    lines = [f"pairs: {summary['same_pairs']} of one person, {different} of two"]
    if "accuracy" in summary:
        lines.append(f"accuracy: {summary['accuracy']:.4f} +- {summary['accuracy_std']:.4f}")
        lines.append(f"threshold: {summary['threshold']:.3f} (squared distance)")
    for far, tar in summary["tar_at_far"].items():
        if tar is None:
            lines.append(f"TAR at FAR {far}: needs both kinds of pair")
            continue
        remark = f" (no false accept in {different})" if float(far) * different < 1 else ""
        if "tar_at_nearest_far" in summary:
            remark += f"; {summary['tar_at_nearest_far'][far]:.4f} as InsightFace reports it"
        lines.append(f"TAR at FAR {far}: {tar:.4f}{remark}")
    return "\n".join(lines)
