"""Reads the tensors in a PyTorch checkpoint, however a script has nested them, and runs no code."""

import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpsoftmax.core.json_file import MAX_NESTING

TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".tar")
# What scripts call the layer that holds the class weights, followed by a dot.
HEAD_NAME = re.compile(
    r"\w*(head|classifier|softmax|partial_fc|arcface|cosface|margin|metric|loss|criterion)\w*\."
)
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")  # Added by DDP and torch.compile.


class _Ignored:
    """Stands in for each class or function that a file names, such as `argparse.Namespace`."""

    def __new__(cls, *arguments: Any) -> "_Ignored":
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        pass


def read_tensors(file: Path) -> dict[str, Any]:
    """The tensors by their dotted paths through the file's dicts. A bare tensor's path is empty."""
    return tensors_in(read_checkpoint(file), file)


def read_checkpoint(file: Path) -> Any:
    """What the file holds. Its tensors are mapped, and not yet read, if the format allows."""
    try:
        import torch
    except ModuleNotFoundError as error:
        raise ValueError(f"reading {file} needs PyTorch: install mpsoftmax[torch]") from error
    try:
        if file.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(file)
        zipped = zipfile.is_zipfile(file)  # As files have been since PyTorch 1.6.
        named = torch.serialization.get_unsafe_globals_in_checkpoint(file) if zipped else []
        # The unpickler puts items only into real dicts, and configs are often an `EasyDict`.
        stand_ins: Any = [(OrderedDict if n.endswith("Dict") else _Ignored, n) for n in named]
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(file, map_location="cpu", weights_only=True, mmap=zipped)
    except PermissionError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise ValueError(
            f"{file} is damaged, or holds objects that could run code and cannot be skipped. "
            "Whatever would run code is refused: save the state_dict() alone"
        ) from error


def tensors_in(content: Any, file: Path) -> dict[str, Any]:
    import torch

    seen: set[int] = set()  # A dict may be stored twice, or hold itself.

    def walk(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
        if depth > MAX_NESTING:
            raise ValueError(f"{file} nests its dicts deeper than the limit of {MAX_NESTING}")
        if isinstance(value, torch.Tensor):
            yield unwrapped(path.removeprefix(".")), value.detach()
        elif isinstance(value, dict) and id(value) not in seen:
            seen.add(id(value))
            for key, child in value.items():
                yield from walk(child, f"{path}.{key}", depth + 1)

    found = list(walk(content, "", 0))
    if not found:
        raise ValueError(
            f"{file} holds no state dict. A pickled module or other object is refused, "
            "because loading it could run code: save its state_dict() instead"
        )
    if len(dict(found)) < len(found):
        raise ValueError(f"{file} holds some weights both with and without the prefix `module.`")
    return dict(found)


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)
