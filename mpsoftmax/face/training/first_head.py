"""`init_head`: gives the people whom a saved head knows their trained class weights."""

import math
import tempfile
from typing import Any

import numpy as np

from mpsoftmax.convert.labels import names_of
from mpsoftmax.core import checkpoint
from mpsoftmax.core.checkpoint import Checkpoint, Table
from mpsoftmax.core.partition import as_slice
from mpsoftmax.core.team import Team, raise_on_all_ranks
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.training.first_weights import head_source
from mpsoftmax.run.class_names import ClassNames

_DROPPED = -1


def load_known_people(head: Any, config: FaceConfig, people: ClassNames, team: Team) -> str:
    """`people` names each class of `head`. Returns a line for the log."""
    stored = raise_on_all_ranks(team, lambda: _open(config))
    classes, rule = raise_on_all_ranks(team, lambda: _match(stored, people))
    # A plain head that loads a margin's weights refuses calls, but a run may start from them.
    loadable = head.margin is not None or "margin" not in stored.values
    if loadable and np.array_equal(classes, np.arange(len(classes))):
        head.load(stored.path.parent, allow_fewer_classes=True)  # A file at a time.
    else:
        weight = head.get_weight()
        raise_on_all_ranks(team, lambda: _copy_rows(stored, classes, weight))
        _load_margin_state(head, stored)
        head.set_weight(weight)
    kept = int((classes != _DROPPED).sum())
    return (
        f"Class weights from {stored.path.parent}, matched {rule}: {kept:,} kept, "
        f"{len(people.classes) - kept:,} new, {len(classes) - kept:,} dropped."
    )


def _open(config: FaceConfig) -> Checkpoint:
    source, folder = config.init_head, head_source(config)
    if folder is None:
        raise ValueError(
            f"init_head {source} is not a saved head or a run with one; "
            "`mpsoftmax convert` makes one from other programs' files"
        )
    stored = Checkpoint(folder, "head")
    if stored.shapes.keys() & {"weight", "bias"} != {"weight"}:
        raise ValueError(f"{source} has a bias or no weight, so it is not a face job's head")
    _, *centers, width = stored.shapes["weight"]
    for key, theirs in {"embedding_size": width, "sub_centers": math.prod(centers)}.items():
        if theirs != (ours := getattr(config, key)):
            raise ValueError(f"the head {source} has {key} {theirs}, and this run has {ours}")
    return stored


def _match(stored: Checkpoint, data: ClassNames) -> tuple[np.ndarray, str]:
    """The class that each of the stored head's rows goes to, and how that was decided."""
    rows, folder = stored.shapes["weight"][0], stored.path.parent
    people = list(map(str, data.classes))
    if known := names_of(folder, rows):
        names, people, rule = known.to_compare_with(data), data.to_compare_with(known), "by name"
    elif rows <= len(people):
        return np.arange(rows), "by position, since it has no labels.json"
    elif all(person.isdecimal() and int(person) < rows for person in people):
        names, rule = list(map(str, range(rows))), "by label number"
        people = [str(int(person)) for person in people]
    else:
        raise ValueError(
            f"{folder} has {rows:,} classes and the data {len(people):,}, "
            "and there is no labels.json to say whose rows they are"
        )
    place = {person: number for number, person in enumerate(people)}
    classes = np.array([place.get(name, _DROPPED) for name in names])
    if (classes == _DROPPED).all():
        raise ValueError(
            f"the data, with names such as {people[0]!r}, has none of the people in {folder}, "
            f"such as {names[0]!r}: leave out init_head to start a new head"
        )
    return classes, rule


def _copy_rows(stored: Checkpoint, classes: np.ndarray, weight: np.ndarray) -> None:
    for rows, block in stored.read("weight", range(len(classes))):
        targets = classes[as_slice(rows)]
        weight[targets[targets != _DROPPED]] = block[targets != _DROPPED]


def _load_margin_state(head: Any, stored: Checkpoint) -> None:
    """Only `head.load` takes a margin's running values, so it gets them with a single class."""
    tables = {name: Table.whole(stored.whole(name)) for name in stored.shapes if name != "weight"}
    tables["weight"] = Table.whole(np.ones((1, *stored.shapes["weight"][1:]), np.float32))
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.save(folder, "head", tables, stored.values | {"margin": None})
        head.load(folder, allow_fewer_classes=True)
