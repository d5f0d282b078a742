"""The Gluon head's `predict` and `label_rank`, given the contexts' arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpsoftmax.core import checks, label_rank, predict
from mpsoftmax.core.exclusions import Exclusions
from mpsoftmax.core.ops import Array
from mpsoftmax.core.options import dtype_name
from mpsoftmax.core.team import raise_on_all_ranks
from mpsoftmax.gluon import attach, inputs
from mpsoftmax.gluon.store import ShardStore


class Ranking:
    """One call, which every process makes. It checks the inputs and shares the exclusions."""

    def __init__(self, store: ShardStore, call: str, embeddings: Any, exclude: Any) -> None:
        self._store, self._team = store, store.processes.named(call)
        self._listed = isinstance(embeddings, list | tuple)
        self._xs = self._checked(inputs.embedding_parts, embeddings, store.contexts, store.options)
        self._team.require_same({"exclude is None": exclude is None})
        parts = self._team.allgather(self._checked(self._exclusions, exclude))
        self._sizes = [part.size for part in parts]
        self._excluded = None if exclude is None else Exclusions.joined(parts)

    def best_classes(self, k: int) -> tuple[Any, Any]:
        self._team.require_same({"k": k})
        k = predict.checked_k(k, self._store.options)
        classes, scores = self._scan(predict.predict, k) or (None, None)
        return self._results(classes, (k,), "int64"), self._results(scores, (k,), "float32")

    def label_ranks(self, labels: Any) -> Any:
        store = self._store
        mine = self._checked(inputs.host_labels, labels, self._xs, store.contexts, store.options)
        ranks = self._scan(label_rank.label_rank, np.concatenate(self._team.allgather(mine)))
        return self._results(ranks, (), "int64")

    def _checked(self, check: Callable[..., Any], *arguments: Any) -> Any:
        return raise_on_all_ranks(self._team, lambda: check(*arguments))

    def _exclusions(self, exclude: Any) -> Exclusions:
        options = self._store.options
        if exclude is None:
            return Exclusions(sum(x.size for x in self._xs) // options.width)
        parts = []
        tables = inputs.per_device("exclude", exclude, self._store.contexts, or_numpy=True)
        for table, x in zip(tables, self._xs, strict=True):
            checks.label_type(dtype_name(table.dtype), options.num_classes)
            table = table if isinstance(table, np.ndarray) else table.asnumpy()
            parts.append(Exclusions.of(table, x.shape, options.num_classes))
        return Exclusions.joined(parts)

    def _scan(self, function: Callable[..., Any], argument: Any) -> Any:
        """The result of the core's function, or None if no process has a row."""
        if not any(self._sizes):
            return None
        store, options = self._store, self._store.options
        rows = [
            x.reshape((-1, options.width)).astype("float32", copy=False) for x in self._xs if x.size
        ]
        # MXNet's float16 products would round the logits themselves.
        given = dtype_name(self._xs[0].dtype)
        dtype = options.product_dtype(given) if store.engine == "triton" else "float32"
        exchange, x = (
            store.exchange(self._sizes, self._team),
            store.to_engine(rows, (options.width,)),
        )
        return function(store.shards(), exchange, options, x, argument, dtype, self._excluded)

    def _results(self, array: Array, row_shape: Sequence[int], dtype: str) -> Any:
        width = self._store.options.width
        sizes = [(x.size // width, x.context) for x in self._xs if x.size]
        parts = [] if array is None else self._store.scatter(array, sizes)
        layout = [((*x.shape[:-1], *row_shape), x.context) for x in self._xs]
        results = attach.shaped(parts, layout, dtype)
        return results if self._listed else results[0]
