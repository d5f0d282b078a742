"""`mpsoftmax export`: write a trained trunk as ONNX, or as an MXNet symbol and parameters."""

import argparse
import sys
from pathlib import Path

import numpy as np

from mpsoftmax.face.export.classifier import read_classifier
from mpsoftmax.face.export.names import ONNX_SUFFIX, SYMBOL_SUFFIX
from mpsoftmax.face.trunks.frameworks import framework_of
from mpsoftmax.face.trunks.model_options import add_model_options, model_options
from mpsoftmax.face.trunks.store import load_model, model_files
from mpsoftmax.run.files import existing, refuse_own_input


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a run or model folder, or a model's file")
    parser.add_argument(
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help=f"NAME{ONNX_SUFFIX}, or NAME{SYMBOL_SUFFIX} for MXNet (with NAME-0000.params)",
    )
    parser.add_argument("--classifier", action="store_true", help="add a run's head and its names")
    add_model_options(parser)
    parser.add_argument("--overwrite", action="store_true", help="replace existing files")


def run(args: argparse.Namespace) -> int:
    files = _files_for(args.output)
    if not args.overwrite and (taken := existing(args.output.parent, args.output.name, files)):
        raise ValueError(f"{taken} exists: choose another --output, or pass --overwrite")
    model = load_model(args.model, args.trunk, model_options(args))
    if model.note:
        print(model.note, file=sys.stderr)
    refuse_own_input(model_files(args.model), files, "choose another --output")
    for name, weight in model.weights.items():
        if not np.isfinite(weight).all():
            raise ValueError(f"{args.model} has values that are not finite, in {name}")
    head = read_classifier(args.model) if args.classifier else None
    if args.output.suffix == ONNX_SUFFIX:
        from mpsoftmax.face.export.to_onnx import write_onnx

        write_onnx(model, args.output, head)
        if head is None:
            _note_if_insightface_skips(*model.spec.image_size)
    elif framework_of(model.spec) == "torch":
        raise ValueError(
            f"MXNet cannot hold the PyTorch trunk {model.spec.name}: export it as ONNX"
        )
    else:
        from mpsoftmax.face.export.to_mxnet import write_mxnet

        write_mxnet(model, files[0], files[1], head)
    print(*files, sep="\n")
    return 0


def _files_for(output: Path) -> list[Path]:
    if output.suffix == ONNX_SUFFIX:
        return [output]
    if output.name.endswith(SYMBOL_SUFFIX):
        return [output, output.with_name(output.name.removesuffix(SYMBOL_SUFFIX) + "-0000.params")]
    raise ValueError(f"--output {output} must end in {ONNX_SUFFIX} or {SYMBOL_SUFFIX}")


def _note_if_insightface_skips(height: int, width: int) -> None:
    """That package tells a model's task from its input size; 192 means landmarks."""
    if height != width or height < 112 or height % 16 or height == 192:
        print(
            f"note: insightface's get_model does not take a {height}x{width} input for a "
            "recognition model; load this file with its ArcFaceONNX class",
            file=sys.stderr,
        )
