"""Gluon parameters that keep their own device, and one that stands for the whole matrix."""

from __future__ import annotations

import inspect
import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mpsoftmax.core.checks import host_array
from mpsoftmax.core.initial import DEFAULT_STD, random_rows
from mpsoftmax.core.margins import RunningState
from mpsoftmax.core.named_arrays import fill
from mpsoftmax.core.ops import Array
from mpsoftmax.core.options import Options
from mpsoftmax.core.partition import as_slice
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.holder import ShardHolder
from mpsoftmax.gluon.store import ShardStore, fits_one_array
from mpsoftmax.gluon.watched_array import WatchedArray

# What Gluon passes as the initializer when the user has chosen none.
_UNCHOSEN = (
    inspect.signature(mx.gluon.Block.initialize).parameters["init"].default,
    inspect.signature(mx.gluon.ParameterDict.initialize).parameters["init"].default,
    None,
)


def _spread(init: Any, options: Options) -> tuple[float, bool] | None:
    """The deviation, and whether it is uniform, of the initializers that the head draws itself.

    From MXNet's generator, processes with equal seeds would draw equal rows.
    """
    if init is None:
        return DEFAULT_STD, False
    if type(init) is mx.init.Normal:
        return init.sigma, False
    if type(init) is mx.init.Uniform:
        return init.scale / math.sqrt(3), True
    if not isinstance(init, mx.init.Xavier):
        return None
    # The whole matrix's fans, so that the scale does not follow the shard's size.
    fan_out, fan_in = options.num_classes, options.width
    fan = {"in": fan_in, "out": fan_out, "avg": (fan_in + fan_out) / 2}[init.factor_type]
    uniform = init.rnd_type == "uniform"
    return math.sqrt(init.magnitude / fan / (3 if uniform else 1)), uniform


class _Gradient(WatchedArray):
    """It is computed when it is first used after a backward pass, so it is never a step behind."""

    def __init__(self, parameter: ShardParameter) -> None:
        super().__init__(parameter._present_gradient)
        self._holder = parameter.holder

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, slice) and key == slice(None):
            self._holder.note_overwrite()
        super().__setitem__(key, value)


class ShardParameter(mx.gluon.Parameter):
    """Some classes' rows of the weight or the bias. Whatever `ctx` it is given, it stays put."""

    _grad: Any

    def __init__(
        self, name: str, role: str, shape: tuple[int, ...], store: ShardStore, holder: ShardHolder
    ) -> None:
        self.role, self.store, self.holder = role, store, holder
        super().__init__(name, shape=shape)

    @property
    def array(self) -> Array:
        """The values themselves, in the engine's own kind of array."""
        if self._data is None:
            raise RuntimeError(f"{self.name} has not been initialized: call head.initialize()")
        return self._data[0]

    def initialize(
        self,
        init: Any = None,
        ctx: Any = None,
        default_init: Any = None,
        force_reinit: bool = False,
    ) -> None:
        if self._data is not None and not force_reinit:
            warnings.warn(
                f"{self.name} is already initialized: pass force_reinit=True", stacklevel=2
            )
            return
        self.store.check_placement(ctx)
        self.allocate()
        chosen = init or self.init or (default_init if self.role == "weight" else None)
        if any(chosen is default for default in _UNCHOSEN):
            chosen = None
        self._draw(None if chosen is None else mx.init.create(chosen))

    def _draw(self, init: Any) -> None:
        shard = self.holder.shard
        if init is None and self.role == "bias":
            self.array[:] = 0
        elif self.role == "weight" and (spread := _spread(init, self.store.options)):
            seed = self.store.sampling().seed
            fill(
                shard,
                self.array,
                random_rows(seed, shard.classes, math.prod(self.shape[1:]), *spread),
            )
        else:
            values = mx.nd.zeros(self.shape)
            init._init_weight(mx.init.InitDesc(self.name), values)
            self.set_data(values)

    def allocate(self) -> None:
        """Make room for the values, which the caller then writes."""
        self._ctx_list, self._data = [self.holder.ctx], [self.holder.shard.ops.empty(self.shape)]
        self._init_grad()

    def _init_grad(self) -> None:
        self._grad = None
        self.holder.forget()
        if not self.holder.holds_ndarrays or self.grad_req == "null":
            return
        if self.holder.stores_gradient:
            self._grad = [self.holder.new_gradient(self)]
        # Only a variable has the flag that trainers read. An unwritten gradient takes no memory.
        gradients = self._grad or [self.holder.shard.ops.empty(self.shape)]
        mx.autograd.mark_variables(self._data, gradients, self.grad_req)

    def _check(self, arrays: Any, ctx: Any) -> None:
        if arrays is None:
            raise RuntimeError(f"{self.name} has not been initialized: call head.initialize()")
        if ctx not in (None, list, self.holder.ctx):
            raise RuntimeError(f"{self.name} lives on {self.holder.ctx} alone, not on {ctx}")

    def _check_and_get(self, arrays: Any, ctx: Any) -> Any:
        self._check(arrays, ctx)
        if arrays is self._data:
            self.store.before_use(self.holder)
            arrays = [WatchedArray(partial(self._before_use, arrays[0]))]
        return arrays if ctx is list else arrays[0]

    def _before_use(self, array: Any) -> Any:
        self.store.before_use(self.holder)
        return array

    @property
    def grad_req(self) -> str:
        return str(self._grad_req)

    @grad_req.setter
    def grad_req(self, request: str) -> None:
        if self._data is not None:
            self.store.collect_passes()
        mx.gluon.Parameter.grad_req.fset(self, request)

    def grad(self, ctx: Any = None) -> Any:
        self._exposed(ctx)
        return _Gradient(self)

    def _exposed(self, ctx: Any = None) -> Any:
        if self._data is not None and self.grad_req != "null":
            self.store.collect_passes()
            self.holder.expose_gradient()
        return super().grad(ctx)

    def _present_gradient(self) -> Any:
        gradient = self._exposed()
        if self.holder.lost_gradient and not self.array._fresh_grad:
            raise RuntimeError(
                f"the last step applied the gradient of {self.name} without storing it: read "
                "grad() between backward and the step, and it stays until the next backward pass"
            )
        return gradient

    def list_grad(self) -> list[Any]:
        return [self.grad()]

    def zero_grad(self) -> None:
        self.store.collect_passes(discard=True)
        self.holder.forget()
        super().zero_grad()

    def set_data(self, data: Any) -> None:
        self.store.collect_passes()
        self.holder.before_write()
        if isinstance(data, mx.nd.NDArray):
            data = data.asnumpy()
        self.holder.shard.ops.upload(host_array(self.name, data, self.shape), self.array)

    def _load_init(self, data: Any, ctx: Any = None, **dtypes: Any) -> None:
        self.store.check_placement(ctx)
        values = host_array(self.name, data.asnumpy(), self.shape)
        if self._data is None:
            self.allocate()
        self.set_data(values)

    def _reduce(self) -> Any:
        return mx.nd.array(self.holder.shard.ops.host(self.array))

    def reset_ctx(self, ctx: Any) -> None:
        """A shard keeps its device."""
        self.store.check_placement(ctx)

    def cast(self, dtype: Any) -> None:
        """Weights stay float32."""

    def list_ctx(self) -> list[Any]:
        return [self.holder.ctx]


class EngineParameter(ShardParameter):
    """Rows that the Triton engine holds. `data()` copies them, and `set_data` writes through."""

    def _check_and_get(self, arrays: Any, ctx: Any) -> Any:
        self._check(arrays, ctx)
        copy = self._reduce().as_in_context(self.holder.ctx)
        return [copy] if ctx is list else copy

    def grad(self, ctx: Any = None) -> Any:
        raise RuntimeError(
            f"engine='triton' never stores the gradient of {self.name}: use ShardedTrainer to "
            "clip and update, or engine='native' to read it"
        )


class StatisticsParameter(EngineParameter):
    """A margin's running values, on the first shard's device."""

    def __init__(self, prefix: str, state: RunningState, store: ShardStore) -> None:
        shape, self._initial = (len(state.initial),), state.initial
        super().__init__(f"{prefix}{state.name}", state.name, shape, store, store.holders[0])
        self._differentiable, self.grad_req = False, "null"

    def _draw(self, init: Any) -> None:
        self.set_data(self._initial)

    def _init_grad(self) -> None:
        """It has no gradient."""


class WholeParameter:
    """Stands for all shards in `save_parameters` and `load_parameters`."""

    def __init__(self, parameters: Sequence[ShardParameter]) -> None:
        self._parameters = parameters
        self._shape = (parameters[0].store.options.num_classes, *parameters[0].shape[1:])

    def _reduce(self) -> Any:
        if self._parameters[0].store.processes.size > 1:
            raise ValueError("this process holds only some of the head's rows: use head.save")
        if not fits_one_array(self._shape):
            raise ValueError(
                f"MXNet cannot hold the head's {self._shape} weight in one array: use head.save"
            )
        return mx.nd.concat(*(parameter._reduce() for parameter in self._parameters), dim=0)

    def _load_init(self, data: Any, ctx: Any = None, **dtypes: Any) -> None:
        self._parameters[0].store.check_placement(ctx)
        role = self._parameters[0].role
        whole: np.ndarray = host_array(f"the head's stored {role}", data.asnumpy(), self._shape)
        for parameter in self._parameters:
            if parameter._data is None:
                parameter.allocate()
            parameter.set_data(whole[as_slice(parameter.holder.shard.classes)])


_stock_zero_grad = mx.gluon.ParameterDict.zero_grad


def _zero_grad(self: Any) -> None:
    """Gluon's method clears arrays directly, and would miss a gradient that is not stored yet."""
    others = mx.gluon.ParameterDict()
    for name, parameter in self.items():
        if isinstance(parameter, ShardParameter):
            parameter.zero_grad()
        else:
            others.update({name: parameter})
    _stock_zero_grad(others)


mx.gluon.ParameterDict.zero_grad = _zero_grad
