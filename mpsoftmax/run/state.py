"""What a learner holds beside its head and its optimizers, stored for any number of devices."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpsoftmax.core import checkpoint
from mpsoftmax.core.checkpoint import Checkpoint, Table
from mpsoftmax.core.partition import as_slice, consecutive
from mpsoftmax.core.team import Team, raise_on_all_ranks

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
        weights = {
            name: Table.whole(array.reshape(-1), mine=team.rank == 0)
            for name, array in self.weights.items()
        }
        checkpoint.save(directory, "trunk", weights, self.values, team)
        own = {
            name: Table(shape, [(rows, array)] if rows else [])
            for name, (array, rows, shape) in self._own(team).items()
        }
        checkpoint.save(directory, "devices", own, team=team)

    def loaded(self, directory: Path, team: Team) -> "TrunkState":
        """The stored state, in this one's shapes. Other device counts get the mean statistics."""
        own = self._own(team)
        return raise_on_all_ranks(team, lambda: self._read(directory, own))

    def _own(self, team: Team) -> dict[str, tuple[np.ndarray, range, tuple[int, ...]]]:
        """Each array that is split over the processes, with its rows and the whole's shape."""
        flat = [np.concatenate([[], *map(np.ravel, arrays)]) for arrays in self.statistics]
        arrays = {f"carried.{name}": array for name, array in self.carried.items()}
        if flat[0].size:
            arrays[_STATISTICS] = np.stack(flat)
        lengths, own = team.allgather({name: len(array) for name, array in arrays.items()}), {}
        for name, array in arrays.items():
            ranges = consecutive(process[name] for process in lengths)
            own[name] = (array, ranges[team.rank], (ranges[-1].stop, *array.shape[1:]))
        return own

    def _read(self, directory: Path, own: dict[str, Any]) -> "TrunkState":
        trunk, devices = Checkpoint(directory, "trunk"), Checkpoint(directory, "devices")
        weights = {
            name: _whole(trunk, name, (like.size,)).reshape(like.shape).astype(like.dtype)
            for name, like in self.weights.items()
        }
        mine = {}
        for name, (like, rows, shape) in own.items():
            count = devices.shapes.get(name, shape)[0] if name == _STATISTICS else shape[0]
            whole = _whole(devices, name, (count, *shape[1:]))
            if count != shape[0]:
                whole = np.broadcast_to(whole.mean(0), shape)
            mine[name] = whole[as_slice(rows)].astype(like.dtype)
        likes, statistics = self.statistics[0], []
        for flat in mine.get(_STATISTICS, np.empty((len(self.statistics), 0))):
            places = zip(consecutive(like.size for like in likes), likes)
            statistics.append(
                [flat[as_slice(p)].reshape(a.shape).astype(a.dtype) for p, a in places]
            )
        carried = {name: mine[f"carried.{name}"] for name in self.carried}
        return TrunkState(weights, statistics, carried, trunk.values)


def _whole(stored: Checkpoint, name: str, shape: tuple[int, ...]) -> np.ndarray:
    if stored.shapes.get(name) != shape:
        raise ValueError(
            f"{stored.path} is of another model: its {name} has shape {stored.shapes.get(name)}, "
            f"and this run's has {shape}"
        )
    return stored.whole(name)


def step_seed(seed: int, step: int, rank: int) -> int:
    """Seeding every step leaves no generator to store, and MXNet cannot store one."""
    return int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0] >> 1)
