"""Finds the nearest people with a head whose class weights are their means, on every device."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import mpsoftmax
from mpsoftmax.core.partition import as_slice, blocks_of, split_evenly
from mpsoftmax.face.embed import write_matrix
from mpsoftmax.run.bars import progress_bar
from mpsoftmax.run.command import run_on
from mpsoftmax.run.devices import Devices
from mpsoftmax.run.signals import Stopped

Predict = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

_BATCH = 8192


def nearest_people(
    means: np.ndarray, queries: Iterable[np.ndarray], k: int, devices: Devices, folder: Path
) -> tuple[np.ndarray, np.ndarray]:
    """For each unit row in the blocks of `queries`, the `k` nearest `means` and their cosines.

    The arrays pass through files in `folder`, which PyTorch's processes share.
    """
    devices = replace(devices, count=min(devices.count, len(means)))
    with tempfile.TemporaryDirectory(prefix=".search-", dir=folder) as scratch:
        files = Path(scratch)
        np.save(files / "means.npy", means)
        shape = write_matrix(files / "queries.npy", queries)[0], min(k, len(means))
        np.save(files / "people.npy", np.zeros(shape, np.int64))
        np.save(files / "cosines.npy", np.zeros(shape, np.float32))
        if isinstance(run_on(devices, partial(_search, files)), Stopped):
            raise KeyboardInterrupt
        return np.load(files / "people.npy"), np.load(files / "cosines.npy")


def _search(files: Path, devices: Devices) -> None:
    means, queries, people, cosines = (
        np.load(files / f"{name}.npy", mmap_mode="r+")
        for name in ("means", "queries", "people", "cosines")
    )
    build = _torch_head if devices.framework == "torch" else _gluon_head
    predict = build(means, people.shape[1], devices)
    with progress_bar("searching", len(queries), "face", disable=devices.rank > 0) as bar:
        for batch in blocks_of(range(len(queries)), _BATCH):
            mine = as_slice(split_evenly(batch, devices.world_size)[devices.rank])
            people[mine], cosines[mine] = predict(queries[mine])
            bar.update(len(batch))


def _torch_head(means: np.ndarray, k: int, devices: Devices) -> Predict:
    import torch

    from mpsoftmax.torch import ShardedSoftmaxHead

    device = f"cuda:{devices.local_rank}" if devices.on_gpu else "cpu"
    head = ShardedSoftmaxHead(*means.shape, device=device)
    head.set_weight(means)

    def predict(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        people, cosines = head.predict(torch.tensor(rows, device=device), k)
        return people.cpu().numpy(), cosines.cpu().numpy()

    return predict


def _gluon_head(means: np.ndarray, k: int, devices: Devices) -> Predict:
    from mpsoftmax.gluon.compat import mx

    ctx = [(mx.gpu if devices.on_gpu else mx.cpu)(number) for number in range(devices.count)]
    head = mpsoftmax.ShardedSoftmaxHead(len(means), means.shape[1], ctx=ctx)
    head.initialize()
    head.set_weight(means)

    def predict(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        parts = [mx.nd.array(*pair) for pair in zip(np.array_split(rows, len(ctx)), ctx)]
        people, cosines = (
            np.concatenate([part.asnumpy() for part in found]) for found in head.predict(parts, k)
        )
        return people, cosines

    return predict
