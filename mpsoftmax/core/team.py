"""The processes that share a head, as their hosts see each other."""

from __future__ import annotations

from collections.abc import Callable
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


def together(team: Team, action: Callable[[], T]) -> T:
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
