"""The processes that share a head, as their hosts see each other."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
_SHARED_ERRORS = (ValueError, TypeError, OSError)


class Team(Protocol):
    rank: int
    size: int

    def allgather(self, value: Any) -> list[Any]:
        """Every process's Python object, in rank order."""


class Alone:
    rank = 0
    size = 1

    def allgather(self, value: Any) -> list[Any]:
        return [value]


def raise_on_all_ranks(team: Team, action: Callable[[], T]) -> T:
    """Run `action`. If it meets bad input on one process, all raise, and none is left waiting."""
    try:
        result = action()
    except _SHARED_ERRORS as error:
        team.allgather((next(k for k in _SHARED_ERRORS if isinstance(error, k)), str(error)))
        raise
    for rank, failure in enumerate(team.allgather(None)):
        if failure is not None:
            kind, message = failure
            raise kind(f"on rank {rank}: {message}")
    return result


def require_same(team: Team, settings: Mapping[str, Any]) -> None:
    """Every process raises if one of these differs between them."""
    first, *others = team.allgather(dict(settings))
    for rank, theirs in enumerate(others, 1):
        for name in first | theirs:
            if first.get(name) != theirs.get(name):
                raise ValueError(
                    f"{name} must be the same in every process, and is {first.get(name)} on "
                    f"rank 0 but {theirs.get(name)} on rank {rank}"
                )
