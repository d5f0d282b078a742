"""Opens stored class weights, and gives them a range of rows at a time."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mpsoftmax.convert.class_weights import bias_of, classes_first, find_weight
from mpsoftmax.convert.labels import find_head, labels_beside
from mpsoftmax.convert.torch_files import TORCH_SUFFIXES, read_checkpoint, read_tensors, tensors_in
from mpsoftmax.core import checkpoint
from mpsoftmax.core.checkpoint import Checkpoint, Table
from mpsoftmax.core.partition import as_slice, blocks_of, split_evenly

Tables = dict[str, Table]

# What arcface_torch has called a rank's file, the newest first.
_TORCH_RANKS = (
    re.compile(r"checkpoint_gpu_(\d+)\.pt"),
    re.compile(r"softmax_fc_gpu_(\d+)\.pt"),
    re.compile(r"rank[_:](\d+)_softmax_weight\.pt"),
)
_MXNET_RANK = re.compile(r"(\d+)_centers\.param")
_MXNET_PART = re.compile(r"fc7_(\d+)_weight")


def open_source(path: Path, classes: int | None, choice: str | None = None) -> Tables:
    """The `weight`, and the `bias` if there is one. One rank's file stands for all beside it.

    `choice` names the class weights among a single checkpoint's arrays.
    """
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    tables = _open(path, classes) if choice is None else _checkpoint(path, classes, choice)
    found = tables["weight"].shape[0]
    if classes not in (None, found):
        raise ValueError(f"{path} holds {found} classes, not {classes}")
    return tables


def _open(path: Path, classes: int | None) -> Tables:
    if folder := find_head(path):
        return _stored_head(Checkpoint(folder, "head"))
    for pattern in _TORCH_RANKS:
        if files := _rank_files(path, pattern):
            return {"weight": _arcface_torch(files)}
    if files := _rank_files(path, _MXNET_RANK):
        return {"weight": _padded(files, _centers, classes, path)}
    if path.is_file() and path.suffix == ".npy":
        return _dense(path, classes)
    if _is_checkpoint(path):
        return _checkpoint(path, classes, None)
    raise ValueError(
        f"{path} is not a saved head, a .npy, .params or PyTorch file, or a folder with "
        "checkpoint_gpu_0.pt, softmax_fc_gpu_0.pt, rank_0_softmax_weight.pt or 0_centers.param"
    )


def bias_file(weight_file: Path) -> Path:
    return weight_file.with_suffix(".bias.npy")


def _stored_head(stored: Checkpoint) -> Tables:
    if "weight" not in stored.shapes:
        raise ValueError(f"{stored.path} is damaged: it has no weight")
    return {
        name: Table(shape, stored.read(name, range(shape[0])))
        for name, shape in stored.shapes.items()
    }


def _dense(file: Path, classes: int | None) -> Tables:
    def read(file: Path) -> np.ndarray:
        try:
            return np.lib.format.open_memmap(file, "r")
        except (ValueError, EOFError) as error:
            raise ValueError(f"{file} is damaged or is not an array of numbers: {error}") from error

    arrays = {"weight": read(file)}
    if bias_file(file).exists():
        arrays["bias"] = read(bias_file(file))
    return _whole(file, arrays, "weight", classes, by_rows=labels_beside(file).exists())


def _whole(
    file: Path, arrays: dict[str, Any], name: str, classes: int | None, by_rows: bool = False
) -> Tables:
    """`by_rows` is for our own files, which are known to have a row for each class."""
    weight, bias = arrays[name], bias_of(arrays, name)
    _matrix_shape(file, weight, sub_centers=True)
    if classes is None and bias is not None and bias.ndim == 1:
        classes = len(bias)
    if not by_rows:
        weight = classes_first(weight, name, file, classes)
    tables = {"weight": Table(tuple(weight.shape), _chunks([(file, weight)]))}
    if bias is not None:
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"the bias of {file} has shape {bias.shape}, for {len(weight)} rows")
        tables["bias"] = Table(bias.shape, _chunks([(file, bias)]))
    return tables


def _rank_files(path: Path, pattern: re.Pattern[str]) -> list[Path]:
    if path.is_file() and not pattern.fullmatch(path.name):
        return []
    folder = path if path.is_dir() else path.parent
    return [folder / n for n in _in_order((f.name for f in folder.iterdir()), pattern, folder)]


def _in_order(names: Iterable[str], pattern: re.Pattern[str], where: Path) -> list[str]:
    found = {int(match[1]): name for name in names if (match := pattern.fullmatch(name))}
    for rank in range(len(found)):
        if rank not in found:
            raise ValueError(f"{where} has {found[max(found)]}, but rank {rank}'s part is missing")
    return [found[rank] for rank in range(len(found))]


def _arcface_torch(files: list[Path]) -> Table:
    shapes, steps = [], []
    for file in files:
        weight, step = _torch_rank(file)
        shapes.append(_matrix_shape(file, weight))
        steps.append(step)
    classes, width = sum(rows for rows, _ in shapes), shapes[0][1]
    for file, shape, step, rows in zip(
        files, shapes, steps, split_evenly(range(classes), len(files))
    ):
        if step != steps[0]:
            raise ValueError(f"{file} is from step {step}, and {files[0].name} from {steps[0]}")
        if shape != (len(rows), width):
            raise ValueError(
                f"{file} has a {shape} weight, where {len(files)} ranks of one run with {classes} "
                f"classes would give it {(len(rows), width)}"
            )
    return Table((classes, width), _chunks((file, _torch_rank(file)[0]) for file in files))


def _torch_rank(file: Path) -> tuple[Any, int | None]:
    """The class weights, mapped and not yet read, and the step."""
    content = read_checkpoint(file)
    tensors = tensors_in(content, file)
    step = content.get("global_step") if isinstance(content, dict) else None
    return tensors[find_weight(tensors, file)], step if isinstance(step, int) else None


def _is_checkpoint(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in (*TORCH_SUFFIXES, ".safetensors", ".params")


def _checkpoint(file: Path, classes: int | None, choice: str | None) -> Tables:
    is_part = any(pattern.fullmatch(file.name) for pattern in _TORCH_RANKS)
    if is_part or not _is_checkpoint(file):
        raise ValueError(f"--weight goes with a single PyTorch or .params file, not with {file}")
    if file.stem.endswith("_mom"):
        raise ValueError(f"{file} holds momentum, not class weights: give its folder")
    if file.suffix.lower() == ".params":
        stored = _mxnet_arrays(file)
        named = stored.items() if isinstance(stored, dict) else _numbered(stored)
        arrays = {name.removeprefix("arg:"): array for name, array in named}
    else:
        arrays = read_tensors(file)
    if choice is None and (parts := _in_order(arrays, _MXNET_PART, file)):
        return {"weight": _padded(parts, arrays.__getitem__, classes, file)}
    name = find_weight(arrays, file, classes, choice)
    is_ours = name.removesuffix("weight") + "class_range" in arrays
    return _whole(file, arrays, name, classes, by_rows=is_ours)


def _numbered(arrays: list[Any]) -> Iterator[tuple[str, Any]]:
    """A lone array gets the empty name, as a bare tensor does."""
    return ((str(place) if len(arrays) > 1 else "", array) for place, array in enumerate(arrays))


def _centers(file: Path) -> Any:
    arrays = _mxnet_arrays(file)
    if not isinstance(arrays, list) or len(arrays) != 1:
        raise ValueError(f"{file} does not hold one unnamed array of class centres")
    return arrays[0]


def _mxnet_arrays(file: Path) -> Any:
    from mpsoftmax.gluon.compat import mx

    try:
        # An absolute path, which MXNet cannot take for a URL.
        return mx.nd.load(str(file.resolve()))
    except mx.MXNetError as error:
        raise ValueError(f"{file} is damaged or is not an MXNet parameter file") from error


def _padded(
    parts: list[Any], read: Callable[[Any], Any], classes: int | None, where: Path
) -> Table:
    """Every part has the same number of rows, and those past the last class mean nothing."""
    rows, width = _matrix_shape(parts[0], read(parts[0]))
    fewest, most = (rows - 1) * len(parts) + 1, rows * len(parts)
    if fewest == most and classes is None:
        classes = most
    if classes is None or not fewest <= classes <= most:
        raise ValueError(
            f"{where} has {len(parts)} padded parts of {rows} rows, which suit {fewest} to {most} "
            f"classes: {'give --classes' if classes is None else f'not {classes}'}"
        )

    def unpadded(number: int) -> tuple[Any, Any]:
        array = read(parts[number])
        if array.shape != (rows, width):
            raise ValueError(f"{parts[number]} has shape {array.shape}, not {(rows, width)}")
        return parts[number], array[: min(rows, classes - number * rows)]

    return Table((classes, width), _chunks(map(unpadded, range(-(-classes // rows)))))


def _matrix_shape(where: Any, array: Any, sub_centers: bool = False) -> tuple[int, ...]:
    """With `sub_centers`, it may also be (classes, 2 to 8, width)."""
    shape = tuple(array.shape)
    has_centers = sub_centers and len(shape) == 3 and 2 <= shape[1] <= 8
    if (len(shape) != 2 and not has_centers) or 0 in shape or "float" not in str(array.dtype):
        raise ValueError(
            f"{where} holds {array.dtype} {shape}, not a float (classes, width) matrix"
        )
    return shape


def _chunks(parts: Iterable[tuple[Any, Any]]) -> Iterator[tuple[range, np.ndarray]]:
    """Consecutive arrays of NumPy, PyTorch or MXNet, as float32."""
    start = 0
    for where, array in parts:
        size = max(1, checkpoint.FILE_BYTES // (4 * int(np.prod(array.shape[1:]))))
        for rows in blocks_of(range(start, start + len(array)), size):
            block = array[as_slice(rows, start)]
            if not isinstance(block, np.ndarray):
                block = block.asnumpy() if hasattr(block, "asnumpy") else block.float().numpy()
            block = block.astype(np.float32)
            finite = np.isfinite(block).reshape(len(rows), -1).all(1)
            if not finite.all():
                raise ValueError(f"in {where}, class {rows[finite.argmin()]} is not finite")
            yield rows, block
        start += len(array)
        del array  # Before the next part is read.
