"""The `mpsoftmax` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from mpsoftmax import __version__
from mpsoftmax.run.errors import TRACEBACK_SWITCH, USER_ERRORS, error_line

# Each module has add_arguments(parser) and run(args). Only the one asked for is imported, so
# a command needs no other command's requirements.
_COMMANDS = {
    "train": ("mpsoftmax.face.training.command", "train a face model"),
    "train-lm": ("mpsoftmax.lm.command", "train or score a word language model"),
    "verify": ("mpsoftmax.face.verification.command", "score a model, and give its threshold"),
    "clean": ("mpsoftmax.face.cleaning.command", "find wrong labels and duplicates in a data set"),
    "embed": ("mpsoftmax.face.embed", "write an embedding for each image of a data set"),
    "export": ("mpsoftmax.face.export.command", "write a trained trunk as ONNX or for MXNet"),
    "inspect": ("mpsoftmax.face.data.inspect", "count a data set's images and find its problems"),
    "pack": ("mpsoftmax.face.data.pack", "write a data set as a RecordIO file"),
    "convert": ("mpsoftmax.convert.command", "import or export a head's class weights"),
    "check": ("mpsoftmax.check.command", "check the head's results on this machine's devices"),
}


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="mpsoftmax",
        description="Train classifiers whose last layer is too big for one device.",
        epilog=f"Set {TRACEBACK_SWITCH}=1 to see the traceback behind an error's message.",
    )
    parser.add_argument("--version", action="version", version=f"mpsoftmax {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module_name, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv and argv[0] == name:
            module = importlib.import_module(module_name)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Bad input ends with one line on standard error and status 1."""
    try:
        args = _parse(sys.argv[1:] if argv is None else argv)
        return args.run(args)
    except USER_ERRORS as error:
        print(error_line(error), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("mpsoftmax: interrupted", file=sys.stderr)
        return 130
