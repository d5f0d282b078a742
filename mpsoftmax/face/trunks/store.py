"""The stored model: a folder with one safetensors file, which either framework reads."""

import json
import zlib
from dataclasses import asdict
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from mpsoftmax.face.trunks.architectures import TrunkSpec
from mpsoftmax.face.trunks.model import Model
from mpsoftmax.run.files import replacing

FILE_NAME = "model.safetensors"
FORMAT, FORMAT_VERSION = "mpsoftmax-trunk", "1"
TORCH_SUFFIXES = (".pt", ".pth")


def save_model(model: Model, folder: str | Path) -> None:
    """Writes `model` into `folder`. An interrupted save leaves the previous model whole."""
    metadata = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "trunk": json.dumps(asdict(model.spec)),
        "crc32": _checksum(model.weights),
    }
    weights = {name: np.ascontiguousarray(weight) for name, weight in model.weights.items()}
    with replacing(Path(folder, FILE_NAME)) as partial:
        partial.write_bytes(safetensors.numpy.save(weights, metadata))


def load_model(path: str | Path) -> Model:
    """Reads a model folder, a run folder (its best model, else its last) or a `model.pt`."""
    path = Path(path)
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    if path.is_file() and path.suffix.lower() in TORCH_SUFFIXES:
        from mpsoftmax.face.trunks.arcface_torch import read_state_dict

        return read_state_dict(path)
    file = find_stored_model(path)
    if file is None:
        raise ValueError(f"{path} is not a model folder, a run folder with a model, or a model.pt")
    try:
        return _read(file)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"cannot load {file}: {error}") from error


def find_stored_model(path: Path) -> Path | None:
    """The weights file that `path` stands for, if there is one."""
    if path.is_file():
        return path if path.suffix == ".safetensors" else None
    files = (path / folder / FILE_NAME for folder in (".", "best", "last"))
    return next((file for file in files if file.is_file()), None)


def _read(file: Path) -> Model:
    with safe_open(file, framework="numpy") as stored:
        metadata = stored.metadata() or {}
    if metadata.get("format") != FORMAT:
        raise ValueError("it is not a trunk that mpsoftmax saved")
    if metadata["format_version"] != FORMAT_VERSION:
        raise ValueError(f"format version {metadata['format_version']!r} needs a newer mpsoftmax")
    weights = safetensors.numpy.load_file(file)
    if _checksum(weights) != metadata["crc32"]:
        raise ValueError("it is damaged (the weights do not match their checksum)")
    return Model(TrunkSpec(**json.loads(metadata["trunk"])), weights)


def _checksum(weights: dict[str, np.ndarray]) -> str:
    crc = 0
    for name in sorted(weights):
        crc = zlib.crc32(weights[name].tobytes(), crc)
    return f"{crc:08x}"
