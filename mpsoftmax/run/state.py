"""What a learner holds beside its head and its optimizers, stored for any number of devices."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpsoftmax.core.checkpoint import Checkpoint
from mpsoftmax.core.named_arrays import NamedArrays, WholeArray, load_arrays, save_arrays
from mpsoftmax.core.partition import as_slice, consecutive
from mpsoftmax.core.team import Team

_STATISTICS = "statistics"


class TrunkState(NamedTuple):
    """One process's arrays, on the host."""

    # The same on every device.
    weights: dict[str, np.ndarray]
    # Running statistics: for each of this process's devices, its arrays.
    statistics: list[list[np.ndarray]]
    # Recurrent state, for this process's rows of the batch.
    carried: dict[str, np.ndarray]
    values: dict[str, Any]

    def save(self, directory: Path, team: Team) -> None:
        save_arrays(directory, "trunk", team, self._replicated(), self.values)
        save_arrays(directory, "devices", team, self._split(team), {})

    def loaded(self, directory: Path, team: Team) -> "TrunkState":
        """The stored state, in this one's shapes. Other device counts get the mean statistics."""
        state = copy.deepcopy(self)
        values = load_arrays(directory, "trunk", team, lambda _: state._replicated())
        load_arrays(directory, "devices", team, partial(_of_any_devices, state._split(team)))
        return state._replace(values=values)

    def _replicated(self) -> NamedArrays:
        return {
            name: WholeArray((array.size,), array.ravel, partial(_assign, array))
            for name, array in self.weights.items()
        }

    def _split(self, team: Team) -> dict[str, WholeArray]:
        """The arrays of which each process has some rows."""
        arrays: dict[str, tuple[np.ndarray, Callable[[np.ndarray], None]]] = {
            f"carried.{name}": (rows, partial(_assign, rows)) for name, rows in self.carried.items()
        }
        flat = np.stack([np.concatenate([[], *map(np.ravel, own)]) for own in self.statistics])
        if flat.size:
            arrays[_STATISTICS] = (flat, self._set_statistics)
        lengths, split = team.allgather({name: len(a) for name, (a, _) in arrays.items()}), {}
        for name, (array, assign) in arrays.items():
            ranges = consecutive(process[name] for process in lengths)
            rows, shape = ranges[team.rank], (ranges[-1].stop, *array.shape[1:])
            split[name] = WholeArray(shape, array.view, partial(_own, assign, rows, shape), rows)
        return split

    def _set_statistics(self, rows: np.ndarray) -> None:
        for arrays, flat in zip(self.statistics, rows, strict=True):
            for array, places in zip(arrays, consecutive(array.size for array in arrays)):
                _assign(array, flat[as_slice(places)])


def _assign(array: np.ndarray, values: np.ndarray) -> None:
    array[...] = values.reshape(array.shape)


def _own(assign: Callable[..., None], rows: range, shape: tuple[int, ...], whole: Any) -> None:
    if whole.shape != shape:
        whole = np.broadcast_to(whole.mean(0), shape)
    assign(whole[as_slice(rows)])


def _of_any_devices(arrays: dict[str, WholeArray], stored: Checkpoint) -> NamedArrays:
    if (ours := arrays.get(_STATISTICS)) and (shape := stored.shapes.get(_STATISTICS)):
        return arrays | {_STATISTICS: replace(ours, shape=(shape[0], *ours.shape[1:]))}
    return arrays


def step_seed(seed: int, step: int, rank: int) -> int:
    """Seeding every step leaves no generator to store, and MXNet cannot store one."""
    return int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0] >> 1)
