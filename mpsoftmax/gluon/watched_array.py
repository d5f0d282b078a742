"""An NDArray that tells its owner before each use, however long ago it was fetched."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mpsoftmax.gluon.compat import mx


class _PassesForNDArray(type):
    """MXNet assigns `a[:] = b` only if their types are equal."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is mx.nd.NDArray

    __hash__ = type.__hash__


class WatchedArray(mx.nd.NDArray, metaclass=_PassesForNDArray):
    """Stands for what `fetch` returns. Every operator asks for the handle, and so calls it."""

    def __init__(self, fetch: Callable[[], Any]) -> None:
        self._fetch, self.writable = fetch, True

    @property
    def handle(self) -> Any:
        return self._fetch().handle

    def _watched(self, view: Any) -> Any:
        def fetch() -> Any:
            self._fetch()
            return view

        return WatchedArray(fetch)

    def __getitem__(self, key: Any) -> Any:
        return self._watched(self._fetch()[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        self._fetch()[key] = value

    def reshape(self, *shape: Any, **keywords: Any) -> Any:
        return self._watched(self._fetch().reshape(*shape, **keywords))

    def detach(self) -> Any:
        return self._watched(self._fetch().detach())

    def __del__(self) -> None:
        """The handle is the owner's."""

    def __reduce__(self) -> Any:
        return self._fetch().__reduce__()
