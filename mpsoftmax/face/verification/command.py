"""`mpsoftmax verify`: score a model on labelled faces or on pairs of them."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from mpsoftmax.face.data.formats import people_of
from mpsoftmax.face.data.sweep import SOURCE_HELP, add_source_options, open_source
from mpsoftmax.face.verification import ijb, plot
from mpsoftmax.face.verification.all_pairs import check_scorable, embed_labelled, score_all_pairs
from mpsoftmax.face.verification.batches import skip_damaged
from mpsoftmax.face.verification.ijb_files import read_ijb
from mpsoftmax.face.verification.models import add_model_arguments, open_named_model
from mpsoftmax.face.verification.overlap import shared_people, trained_people
from mpsoftmax.face.verification.pairs import read_pairs
from mpsoftmax.face.verification.protocol import FARS, verify
from mpsoftmax.face.verification.rates import pairs_needed
from mpsoftmax.run.files import replacing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    test_set = parser.add_mutually_exclusive_group(required=True).add_argument
    test_set("--data", dest="path", type=Path, help=f"labelled images: {SOURCE_HELP}")
    test_set("--pairs", type=Path, metavar="FILE", help="a pair list, a .bin or CFP's Split/FP")
    test_set("--ijb", type=Path, metavar="DIR", help="IJB-B or IJB-C, with meta/ and loose_crop/")
    add = parser.add_argument
    add(
        "--far",
        type=float,
        nargs="+",
        action="extend",
        help=f"false accept rates for the TAR and cosine (default: {' '.join(map(str, FARS))}; "
        f"with --ijb, {ijb.FARS[0]} to {ijb.FARS[-1]})",
    )
    add("--roc", type=Path, metavar="FILE", help="draw the ROC into a .png, .svg or .pdf file")
    add("--scores", type=Path, metavar="FILE", help="save each pair's cosine in a .npy file")
    add("--json", action="store_true", help="print the scores as one JSON object")
    add_model_arguments(parser, batch_size=16)
    add_source_options(parser)


def run(args: argparse.Namespace) -> int:
    for far in args.far or ():
        if not 0 <= far <= 1:
            raise ValueError(f"--far {far} is not a rate from 0 to 1")
    if args.scores and args.scores.suffix != ".npy":
        raise ValueError(f"cannot save the scores as {args.scores}: name a .npy file")
    if args.scores and args.path:
        raise ValueError("--scores goes with --pairs or --ijb; `mpsoftmax embed` gives any cosine")
    if (args.path_column or args.label_column) and not args.path:
        raise ValueError("--path-column and --label-column go with --data")
    (_verify_data if args.path else _verify_ijb if args.ijb else _verify_pairs)(args)
    return 0


def _verify_data(args: argparse.Namespace) -> None:
    dataset = open_source(args)
    check_scorable(dataset.labels, args.path)
    if args.roc:
        plot.check_drawable(np.array([True, False]), args.roc)
    embed, image_size, flip = open_named_model(args)
    shared = shared_people(trained_people(args.model), people_of(dataset), args.path)
    for note in (*dataset.notes, *shared):
        print(note, file=sys.stderr)
    units, labels = embed_labelled(
        embed, dataset, image_size, flip, args.batch_size, args.workers, skip_damaged
    )
    scores = score_all_pairs(units, labels)
    _report(args, scores.summary(args.far or FARS))
    if args.roc:
        plot.draw_rates(scores.views[0], _title(args), args.roc)


def _verify_pairs(args: argparse.Namespace) -> None:
    pairs = read_pairs(args.pairs, args.images)
    if args.roc:
        plot.check_drawable(pairs.same, args.roc)
    embed, image_size, flip = open_named_model(args)
    for note in pairs.notes:
        print(note, file=sys.stderr)
    report = verify(embed, pairs, image_size, args.batch_size, progress=True, flip=flip)
    _report(args, report.summary(args.far or FARS), 1 - report.distances / 2)
    if args.roc:
        plot.draw_roc(report, _title(args), args.roc)


def _verify_ijb(args: argparse.Namespace) -> None:
    data = read_ijb(args.ijb, args.images and Path(args.images))
    if args.roc:
        plot.check_drawable(data.same, args.roc)
    embed, image_size, flip = open_named_model(args)
    templates = ijb.embed_templates(embed, data, image_size, args.batch_size, args.workers, flip)
    views = [ijb.pair_cosines(view, data.pairs) for view in templates]
    _report(args, ijb.summary(data, views, args.far or ijb.FARS), views[0])
    if args.roc:
        plot.draw_curve(-views[0], data.same, _title(args), args.roc)


def _title(args: argparse.Namespace) -> str:
    data = args.path or args.pairs or args.ijb
    return f"{args.model.absolute().name} on {data.absolute().name}"


def _report(args: argparse.Namespace, summary: dict[str, Any], cosines: Any = None) -> None:
    print(json.dumps(summary) if args.json else _as_text(summary))
    if args.scores:
        with replacing(args.scores) as partial, partial.open("wb") as file:
            np.save(file, cosines)


def _as_text(summary: dict[str, Any]) -> str:
    different = summary["pairs"] - summary["same_pairs"]
    lines = [f"pairs: {summary['same_pairs']} of one person, {different} of two"]
    if "rank1" in summary:
        lines.append("balanced accuracy: {accuracy:.4f}".format(**summary))
        lines.append("rank-1: {rank1:.4f}\nmAP: {map:.4f}".format(**summary))
    if "threshold" in summary:
        lines.append(f"accuracy: {summary['accuracy']:.4f} +- {summary['accuracy_std']:.4f}")
        lines.append(f"threshold: {summary['threshold']:.3f} (squared distance, for that accuracy)")
    for far, tar in summary["tar_at_far"].items():
        if tar is None:
            lines.append(f"TAR at FAR {far}: needs both kinds of pair")
            continue
        remark = f" (no false accept in {different})" if float(far) * different < 1 else ""
        if "tar_at_nearest_far" in summary:
            remark += f"; {summary['tar_at_nearest_far'][far]:.4f} as InsightFace reports it"
        lines.append(f"TAR at FAR {far}: {tar:.4f}{remark}")
    lines.append("cosine to deploy with, for the exported model:")
    lines += [f"  at FAR {far}: {_threshold(summary, far)}" for far in summary["cosine_at_far"]]
    return "\n".join(lines)


def _threshold(summary: dict[str, Any], far: str) -> str:
    cosine, tar = summary["cosine_at_far"][far], summary["tar_at_cosine"][far]
    lack = f"too few pairs of two people, of which it needs {pairs_needed(float(far)):,}"
    if cosine is None:
        return lack
    text = f"{cosine:.4f}" + ("" if tar is None else f", which gives a TAR of {tar:.4f}")
    if flipped := summary.get("flipped_cosine_at_far"):
        text += f" ({flipped[far]:.4f} with mirror images added)"
    return f"about {text}; {lack}" if far in summary["too_few_pairs"] else text
