"""A user's own trunk: `package.module:function`, where `function(embedding_size)` builds it.

Importing runs code, so only a name from the command line may get here. `load_model` and the
`train` command refuse one that only a stored model or a config file gives.
"""

import importlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from typing import Any

from mpsoftmax.face.trunks.architectures import TrunkSpec

_BASE_CLASSES = {("torch", "Module"): "torch", ("mxnet", "HybridBlock"): "gluon"}


def build_network(spec: TrunkSpec) -> Any:
    module, _, function = spec.name.partition(":")
    if os.getcwd() not in sys.path:  # `python -m` looks there, and an installed command does not.
        sys.path.append(os.getcwd())
    with blaming(f"cannot build the trunk {spec.name}"):
        return getattr(importlib.import_module(module), function)(spec.embedding_size)


@cache
def framework_of_network(spec: TrunkSpec) -> str:
    """Goes by the names of its base classes, so that neither framework need be installed."""
    with suppress(ImportError):  # Before the user's `import mxnet`, which may fail without it.
        importlib.import_module("mpsoftmax.gluon.compat")
    kind = type(build_network(spec))
    for base in kind.__mro__:
        if framework := _BASE_CLASSES.get((base.__module__.partition(".")[0], base.__name__)):
            return framework
    raise ValueError(
        f"the trunk {spec.name} returned a {kind.__name__}, "
        "not a torch.nn.Module or a Gluon HybridBlock"
    )


def check_output(spec: TrunkSpec, found: tuple[int, ...] | str) -> None:
    """`found` is the shape of the trunk's output for two images, or what it gave instead."""
    if found != (2, spec.embedding_size):
        raise ValueError(
            f"the trunk {spec.name} gives {found} for 2 images, "
            f"not embeddings of shape {(2, spec.embedding_size)}"
        )


def trying_images(spec: TrunkSpec) -> AbstractContextManager[None]:
    height, width = spec.image_size
    return blaming(f"the trunk {spec.name} fails on images of {height} × {width}")


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Others' code can raise anything, and MXNet adds a C++ stack trace."""
    try:
        yield
    except Exception as error:
        lines = [line for line in str(error).splitlines() if not re.match(r"\s|Traceback|$", line)]
        raise ValueError(f"{what}: {type(error).__name__}: {' '.join(lines)[:400]}") from error
