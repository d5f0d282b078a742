"""`ShardedSoftmaxHead` as a Gluon block."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import numpy as np

from mpsoftmax.core.arguments import Argument, HeadArguments
from mpsoftmax.core.checkpoint import PathLike
from mpsoftmax.core.loss import losses_and_gradient
from mpsoftmax.core.margins import Margin
from mpsoftmax.core.matrix import ClassMatrix
from mpsoftmax.core.options import Options, dtype_name
from mpsoftmax.core.queue import PassQueue
from mpsoftmax.core.scores import RowScores, scores_and_gradients
from mpsoftmax.core.sharded_call import CallSettings, ShardedCall
from mpsoftmax.core.team import raise_on_all_ranks
from mpsoftmax.gluon import attach, inputs
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.parameter import (
    EngineParameter,
    ShardParameter,
    StatisticsParameter,
    WholeParameter,
)
from mpsoftmax.gluon.processes import Processes
from mpsoftmax.gluon.ranking import Ranking
from mpsoftmax.gluon.store import ShardStore
from mpsoftmax.gluon.symbol import SymbolForm


class ShardedSoftmaxHead(HeadArguments, mx.gluon.Block):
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

    in_units = Argument("width")
    use_bias = Argument("bias")
    ctx = Argument("_contexts")
    comm = Argument("_comm")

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
        gradient_samples: int | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        sub_centers: int = 1,
        interclass_threshold: float | None = None,
        softcap: float | None = None,
        engine: str = "auto",
        compute_dtype: Any = None,
        memory_budget: int | None = None,
        seed: int | None = None,
        comm: Any = None,
        prefix: str | None = None,
    ) -> None:
        inputs.refuse_numpy_mode()
        super().__init__(prefix=prefix)
        team = Processes.of(comm).named("ShardedSoftmaxHead()")
        make_options = partial(
            Options.of_new_head,
            num_classes,
            in_units,
            margin=margin,
            bias=bool(use_bias),
            normalize_embeddings=normalize_embeddings,
            sample_rate=sample_rate,
            gradient_samples=gradient_samples,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            engine=engine,
            compute_dtype=compute_dtype,
            memory_budget=memory_budget,
            seed=seed,
            sub_centers=sub_centers,
            interclass_threshold=interclass_threshold,
            softcap=softcap,
        )
        options, self._contexts = raise_on_all_ranks(
            team, lambda: (make_options(), inputs.contexts_of(ctx))
        )
        team.require_same(options.shared_settings)
        if options.engine != "triton" and options.compute_dtype in ("bfloat16", "int8"):
            raise ValueError(
                f"compute_dtype={options.compute_dtype!r} needs engine='triton': MXNet has no such "
                "product"
            )
        self._store = ShardStore(options, self._contexts, self.prefix, team)
        self._store.placed = ctx is not None
        self._lost_margin: str | None = None
        self._symbol_form = SymbolForm(self._store, self.prefix)
        # What `save_parameters` writes, under these names.
        self._saved: dict[str, Any] = {}
        self._saved["weight"] = self._add_parameters("weight", *options.class_shape)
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
    def _options(self) -> Options:
        return self._store.options

    @property
    def _comm(self) -> Any:
        return self._store.processes.comm

    def _assign(self, options: Options) -> None:
        self._store.assign(options)

    @property
    def engine(self) -> str:
        """`"native"`, `"cuda"` or `"triton"`."""
        return self._store.engine

    def forward(self, embeddings: Any, labels: Any) -> Any:
        """Each sample's loss, for (..., D) embeddings and (...) labels on each context."""
        xs, losses = self._call(embeddings, labels, for_scores=False)
        losses = attach.shaped(losses, [(x.shape[:-1], x.context) for x in xs])
        return losses if isinstance(embeddings, list | tuple) else losses[0]

    def scores(self, embeddings: Any, labels: Any) -> Any:
        """A `RowScores` for each context: what a loss of your own needs, without the margin.

        The labels are (...) or (..., K).
        """
        xs, tables = self._call(embeddings, labels, for_scores=True)
        columns = [attach.score_columns(table) for table in tables]
        given = labels if isinstance(labels, list | tuple) else [labels]
        rows = [(x.shape[:-1], x.context) for x in xs]
        layouts = ([(y.shape, x.context) for x, y in zip(xs, given)], rows, rows)
        fields = [attach.shaped([parts[k] for parts in columns], layouts[k]) for k in range(3)]
        scores = [RowScores(*parts) for parts in zip(*fields)]
        return scores if isinstance(embeddings, list | tuple) else scores[0]

    def _call(self, embeddings: Any, labels: Any, for_scores: bool) -> tuple[list[Any], list[Any]]:
        """The checked embeddings, and (b,) losses or (b, K + 2) scores for those with rows."""
        store, options = self._usable_store(), self._options
        team = store.processes.named("the head's scores" if for_scores else "the head's call")
        ours = (self._contexts, options)
        xs = raise_on_all_ranks(team, lambda: inputs.embedding_parts(embeddings, *ours))
        with mx.autograd.pause():
            read = partial(inputs.host_labels, labels, xs, *ours, several=for_scores)
            mine = raise_on_all_ranks(team, read)
        everyone, exchange = store.whole_batch(mine, xs, team)
        if not len(everyone):
            return xs, []
        flat = self._rows(xs)
        recording, training = mx.autograd.is_recording(), mx.autograd.is_training()
        with mx.autograd.pause():
            settings = self._settings(self._dtype(xs, training), recording, training, for_scores)
            rows = exchange.ops.widen(store.to_engine(flat, (self.in_units,)))
            shards, whole = store.shards(), exchange.share(rows)
            batches = [(x, shard.ops.index(everyone)) for x, shard in zip(whole, shards)]
            call = ShardedCall(shards, exchange, batches, settings)
            values, gradient = (scores_and_gradients if for_scores else losses_and_gradient)(call)
            values = exchange.own_rows(values)
            if not recording:
                return xs, store.scatter(values, [(len(x), x.context) for x in flat])
        if for_scores:
            return xs, attach.scores(store, call, flat, (values, gradient), mine)
        return xs, attach.results(store, call, flat, values, gradient)

    def _settings(
        self, dtype: str, recording: bool, training: bool, for_scores: bool
    ) -> CallSettings:
        store, state = self._store, self._options.margin_state
        learning, tracking = recording and store.grad_req() != "null", training and not for_scores
        if learning:
            store.begin_call()
        if store.monitor is not None and tracking and state:
            store.monitor.remember_margin(self._saved[state.name])
        key = store.sampling().next_key() if training else None
        rest = (key, self._margin_state(), tracking, for_scores)
        return CallSettings(self._options, dtype, recording, learning, *rest)

    def predict(self, embeddings: Any, k: int = 1, exclude: Any = None) -> tuple[Any, Any]:
        """The `k` best classes of each row and their logits, without the margin.

        `exclude` is (..., E) classes that a row may not get, padded with -1.
        """
        with mx.autograd.pause():
            return Ranking(self._usable_store(), "predict", embeddings, exclude).best_classes(k)

    def label_rank(self, embeddings: Any, labels: Any, exclude: Any = None) -> Any:
        """How many other classes, those in `exclude` aside, score higher than each row's label."""
        with mx.autograd.pause():
            ranking = Ranking(self._usable_store(), "label_rank", embeddings, exclude)
            return ranking.label_ranks(labels)

    def symbol(self, data: Any, label: Any) -> Any:
        """Each sample's loss as a Symbol, for (B, D) `data`. A bad label gives a NaN loss."""
        if self._usable_store().processes.size > 1:
            raise ValueError("the Symbol form does not support comm: call the head instead")
        return self._symbol_form.loss(data, label)

    @property
    def group2ctxs(self) -> dict[str, Any]:
        """Where `symbol`'s groups go, for `mx.mod.Module`."""
        return self._symbol_form.group2ctxs()

    def get_weight(self) -> np.ndarray:
        """The whole (C, D) matrix, or (C, K, D) with sub-centres, on the host."""
        return self._matrix("get_weight").get("weight")

    def set_weight(self, weight: Any) -> None:
        self._matrix("set_weight", writes=True).set("weight", _on_host(weight))
        self._lost_margin = None

    def get_bias(self) -> np.ndarray:
        return self._matrix("get_bias").get("bias")

    def set_bias(self, bias: Any) -> None:
        self._matrix("set_bias", writes=True).set("bias", _on_host(bias))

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
            matrix = self._matrix("the head's load", writes=True)
            self._lost_margin = matrix.load(directory, allow_fewer_classes)

    def load_parameters(self, filename: str, ctx: Any = None, *args: Any, **kwargs: Any) -> None:
        # Gluon takes a file whose names have no dot for an older format, and then looks for
        # the parameters by `collect_params`.
        view = mx.gluon.Block(prefix="")
        view._reg_params = view.params._params = self._saved
        view.load_parameters(filename, ctx, *args, **kwargs)

    def _collect_params_with_prefix(self, prefix: str = "") -> dict[str, Any]:
        return {f"{prefix}.{name}" if prefix else name: p for name, p in self._saved.items()}

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedSoftmaxHead:
        """The copy has this head's weights and arguments, and no gradient."""
        twin: Any = object.__new__(type(self))
        memo[id(self)] = twin
        store = self._store
        store.collect_passes()
        # A communicator is shared, and the engines' memory and waiting passes are not copied.
        memo[id(store.processes)] = store.processes
        for holder in store.holders:
            memo[id(holder.queue)] = PassQueue()
            memo[id(holder.shard)] = holder.new_shard()
        with mx.autograd.pause():
            for parameter in self.params.values():
                # An NDArray's own deep copy forgets which CPU context it is on.
                for array in parameter._data or ():
                    if isinstance(array, mx.nd.NDArray):
                        memo[id(array)] = array.copy()
                if parameter._grad is not None:
                    memo[id(parameter._grad)] = None
            twin.__dict__.update(copy.deepcopy(vars(self), memo))
        for holder in twin._store.holders:
            holder.reset_gradient()
        return twin

    def __repr__(self) -> str:
        return (
            f"ShardedSoftmaxHead({self.num_classes}, {self.in_units}, "
            f"shards={len(self._contexts)}, margin={self._options.margin})"
        )

    def _rows(self, xs: list[Any]) -> list[Any]:
        """Matrices of one type. Under `record`, the casts and reshapes carry the gradient back."""
        xs = [x if x.ndim == 2 else mx.nd.reshape(x, (-1, self.in_units)) for x in xs if x.size]
        return xs if len({x.dtype for x in xs}) == 1 else [x.astype("float32") for x in xs]

    def _dtype(self, xs: list[Any], training: bool) -> str:
        # MXNet's float16 products have no float32 result, so its own operators use float32.
        if self.engine == "native":
            return "float32"
        return self._options.product_dtype(dtype_name(xs[0].dtype), training)

    def _margin_state(self) -> Any:
        state = self._options.margin_state
        return self._saved[state.name].array if state else None

    def _usable_store(self) -> ShardStore:
        if self._lost_margin:
            raise ValueError(self._lost_margin)
        return self._store

    def _matrix(self, call: str, writes: bool = False) -> ClassMatrix:
        store = self._store
        store.collect_passes()
        for holder in store.holders if writes else ():
            holder.before_write()
        team, state = store.processes.named(call), self._margin_state()
        return ClassMatrix(self._options, store.shards(), team, store.sampling(), state)


def _on_host(value: Any) -> Any:
    return value.asnumpy() if isinstance(value, mx.nd.NDArray) else value
