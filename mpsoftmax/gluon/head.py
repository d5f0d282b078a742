"""`ShardedSoftmaxHead` as a Gluon block."""

from __future__ import annotations

from typing import Any

import numpy as np

from mpsoftmax.core.checkpoint import PathLike
from mpsoftmax.core.exchange import Exchange
from mpsoftmax.core.loss import losses_and_gradient
from mpsoftmax.core.margins import Margin
from mpsoftmax.core.matrix import ClassMatrix
from mpsoftmax.core.options import Options, dtype_name
from mpsoftmax.core.passes import BackwardPass
from mpsoftmax.core.predict import checked_k, predict
from mpsoftmax.core.scores import CallSettings, ShardedCall
from mpsoftmax.core.team import together
from mpsoftmax.gluon import attach, inputs
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.parameter import (
    EngineParameter,
    ShardParameter,
    StatisticsParameter,
    WholeParameter,
)
from mpsoftmax.gluon.processes import Processes
from mpsoftmax.gluon.store import ShardStore
from mpsoftmax.gluon.symbol import SymbolForm


class ShardedSoftmaxHead(mx.gluon.Block):
    """A last layer and its cross-entropy, with the classes split over the contexts in `ctx`.

    It takes and returns one array per context, or bare arrays if there is one context. With `comm`,
    an mpi4py communicator, the classes are split over the contexts of all its processes.
    docs/reference.md lists the arguments.

    >>> from mpsoftmax import ArcFace
    >>> ctx = [mx.cpu(0), mx.cpu(1)]
    >>> head = ShardedSoftmaxHead(1000, 16, ctx=ctx, margin=ArcFace())
    >>> head.initialize()
    >>> xs = [mx.nd.ones((4, 16), c) for c in ctx]
    >>> [part.shape for part in head(xs, [mx.nd.arange(4, ctx=c) for c in ctx])]
    [(4,), (4,)]
    """

    def __init__(
        self,
        num_classes: int,
        in_units: int,
        ctx: Any = None,
        *,
        margin: Margin | None = None,
        use_bias: bool = False,
        normalize_embeddings: bool = True,
        sample_rate: float = 1.0,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        engine: str = "auto",
        compute_dtype: Any = None,
        memory_budget: int | None = None,
        seed: int | None = None,
        comm: Any = None,
        prefix: str | None = None,
    ) -> None:
        super().__init__(prefix=prefix)
        team = Processes.of(comm).during("ShardedSoftmaxHead()")
        arguments = (
            num_classes, in_units, margin, bool(use_bias), normalize_embeddings, sample_rate,
            ignore_index, label_smoothing, engine, compute_dtype, memory_budget, seed,
        )  # fmt: skip
        self._options, self._contexts = together(
            team, lambda: (Options(*arguments), inputs.contexts_of(ctx))
        )
        options = self._options
        team.require_same(vars(options) | {"memory_budget": None})
        if self.engine == "native" and options.compute_dtype == "bfloat16":
            raise ValueError(
                "compute_dtype='bfloat16' needs engine='triton': MXNet has no such product"
            )
        self.num_classes, self.in_units = options.num_classes, options.width
        self._store = ShardStore(options, self._contexts, self.prefix, team)
        self._symbol_form = SymbolForm(self._store, self.prefix)
        # What `save_parameters` writes, under these names.
        self._saved: dict[str, Any] = {"weight": self._add_parameters("weight", options.width)}
        if options.bias:
            self._saved["bias"] = self._add_parameters("bias")
        if state := options.margin_state:
            self._saved[state.name] = running = StatisticsParameter(self.prefix, state, self._store)
            self.params.update({running.name: running})

    def _add_parameters(self, role: str, *row_shape: int) -> WholeParameter:
        for holder in self._store.holders:
            kind = ShardParameter if holder.holds_ndarrays else EngineParameter
            name, shape = f"{holder.name}_{role}", (len(holder.shard.classes), *row_shape)
            holder.parameters[role] = kind(name, role, shape, self._store, holder)
            self.params.update({name: holder.parameters[role]})
        return WholeParameter([holder.parameters[role] for holder in self._store.holders])

    @property
    def engine(self) -> str:
        """`"native"` or `"triton"`."""
        return "triton" if self._options.engine == "triton" else "native"

    def forward(self, embeddings: Any, labels: Any) -> Any:
        """Each sample's loss, for (..., D) embeddings and (...) labels on each context."""
        team, ours = (
            self._store.processes.during("the head's call"),
            (self._contexts, self._options),
        )
        xs = together(team, lambda: inputs.embedding_parts(embeddings, *ours))
        with mx.autograd.pause():
            mine = together(team, lambda: inputs.host_labels(labels, xs, *ours))
        everyone, exchange = self._store.whole_batch(mine, xs, team)
        # Under `record`, these casts and reshapes carry the gradient back.
        flat = [self._rows(x) for x in xs if x.size]
        outputs = self._losses(flat, everyone, self._dtype(xs), exchange) if len(everyone) else []
        losses = attach.shaped(outputs, [(x.shape[:-1], x.context) for x in xs])
        return losses if isinstance(embeddings, list | tuple) else losses[0]

    def _losses(
        self, xs: list[Any], labels: np.ndarray, dtype: str, exchange: Exchange
    ) -> list[Any]:
        store, parts = self._store, [(len(x), x.context) for x in xs]
        recording, training = mx.autograd.is_recording(), mx.autograd.is_training()
        learning = recording and store.grad_req() != "null"
        with mx.autograd.pause():
            if learning:
                store.begin_call()
            state = self._options.margin_state
            if store.monitor is not None and training and state:
                store.monitor.remember(self._saved[state.name])
            shards, key = store.shards(), store.sampling().next_key(training)
            settings = CallSettings(
                self._options, dtype, training, recording, learning, key, self._margin_state()
            )
            embeddings = exchange.share(store.to_engine(xs, (self.in_units,)))
            batches = [(x, shard.ops.index(labels)) for x, shard in zip(embeddings, shards)]
            call = ShardedCall(shards, exchange, batches, settings)
            values, gradient = losses_and_gradient(call)
            values, forwards = exchange.own_rows(values), call.forwards
            if not recording:
                return store.scatter(values, parts)
            gradients = [mx.nd.zeros(x.shape, x.context) for x in xs]
        # The graph is recorded while the devices compute, and gets its values afterwards.
        losses = [attach.with_gradient(*part) for part in zip(xs, gradients, strict=True)]
        if learning:
            losses = store.record(
                losses, (), exchange, lambda s, up: BackwardPass(forwards[s], up.reshape((-1, 1)))
            )
        with mx.autograd.pause():
            store.write((gradient, gradients), (values, losses))
            if store.monitor is not None:
                store.monitor.note_call(xs, losses)
        return losses

    def predict(self, embeddings: Any, k: int = 1) -> tuple[Any, Any]:
        """The `k` best classes of each row and their logits, without the margin."""
        store, team = self._store, self._store.processes.during("predict")
        xs = together(
            team, lambda: inputs.embedding_parts(embeddings, self._contexts, self._options)
        )
        team.require_same({"k": k})
        k = checked_k(k, self._options)
        with mx.autograd.pause():
            flat = [self._rows(x) for x in xs if x.size]
            found: list[list[Any]] = [[], []]
            if any(sizes := team.allgather(sum(len(x) for x in flat))):
                parts = [(len(x), x.context) for x in flat]
                exchange, rows = (
                    store.exchange(sizes, team),
                    store.to_engine(flat, (self.in_units,)),
                )
                best = predict(store.shards(), exchange, self._options, rows, k, self._dtype(xs))
                found = [store.scatter(array, parts) for array in best]
            layout = [((*x.shape[:-1], k), x.context) for x in xs]
            classes, scores = (
                attach.shaped(found[0], layout, "int64"),
                attach.shaped(found[1], layout),
            )
        return (
            (classes, scores) if isinstance(embeddings, list | tuple) else (classes[0], scores[0])
        )

    def symbol(self, data: Any, label: Any) -> Any:
        """Each sample's loss as a Symbol, for (B, D) `data`. A bad label gives a NaN loss."""
        if self._store.processes.size > 1:
            raise ValueError("the Symbol form does not support comm: call the head instead")
        return self._symbol_form.loss(data, label)

    @property
    def group2ctxs(self) -> dict[str, Any]:
        """Where `symbol`'s groups go, for `mx.mod.Module`."""
        return self._symbol_form.group2ctxs()

    def get_weight(self) -> np.ndarray:
        """The whole (C, D) matrix, on the host."""
        return self._matrix("get_weight").get("weight")

    def set_weight(self, weight: Any) -> None:
        self._matrix("set_weight").set("weight", _on_host(weight))

    def get_bias(self) -> np.ndarray:
        return self._matrix("get_bias").get("bias")

    def set_bias(self, bias: Any) -> None:
        self._matrix("set_bias").set("bias", _on_host(bias))

    def save(self, directory: PathLike) -> None:
        """Write a checkpoint that loads on any shard count, in either framework."""
        with mx.autograd.pause():
            self._matrix("the head's save").save(directory)

    def load(self, directory: PathLike, *, allow_fewer_classes: bool = False) -> None:
        """With `allow_fewer_classes`, a smaller head's checkpoint fills the first classes."""
        for parameter in self.params.values():
            if parameter._data is None:
                parameter.initialize()
        with mx.autograd.pause():
            self._matrix("the head's load").load(directory, allow_fewer_classes)

    def load_parameters(self, filename: str, ctx: Any = None, *args: Any, **kwargs: Any) -> None:
        # Gluon takes a file whose names have no dot for an older format, and then looks for
        # the parameters by `collect_params`.
        view = mx.gluon.Block(prefix="")
        view._reg_params = view.params._params = self._saved
        view.load_parameters(filename, ctx, *args, **kwargs)

    def _collect_params_with_prefix(self, prefix: str = "") -> dict[str, Any]:
        return {f"{prefix}.{name}" if prefix else name: p for name, p in self._saved.items()}

    def __repr__(self) -> str:
        return (
            f"ShardedSoftmaxHead({self.num_classes}, {self.in_units}, "
            f"shards={len(self._contexts)}, margin={self._options.margin})"
        )

    def _rows(self, x: Any) -> Any:
        x = x.astype("float32", copy=False)
        return x if x.ndim == 2 else mx.nd.reshape(x, (-1, self.in_units))

    def _dtype(self, xs: list[Any]) -> str:
        # MXNet's float16 products have no float32 result, so its own operators use float32.
        if self.engine == "native":
            return "float32"
        return self._options.product_dtype(dtype_name(xs[0].dtype))

    def _margin_state(self) -> Any:
        state = self._options.margin_state
        return self._saved[state.name].array if state else None

    def _matrix(self, doing: str) -> ClassMatrix:
        store = self._store
        store.collect_passes()
        team, state = store.processes.during(doing), self._margin_state()
        return ClassMatrix(self._options, store.shards(), team, store.sampling(), state)


def _on_host(value: Any) -> Any:
    return value.asnumpy() if isinstance(value, mx.nd.NDArray) else value
