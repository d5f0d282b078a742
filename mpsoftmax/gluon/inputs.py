"""Checks of the per-device arrays that the Gluon head is called with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpsoftmax.core import checks
from mpsoftmax.core.options import Options, dtype_name
from mpsoftmax.gluon.compat import mx


def refuse_numpy_mode() -> None:
    if mx.is_np_array():
        raise RuntimeError(
            "mpsoftmax works on mx.nd arrays, and npx.set_np() has switched Gluon to mx.np: call "
            "npx.reset_np() before building the model"
        )


def contexts_of(ctx: Any) -> list[mx.Context]:
    if ctx is None:
        return [mx.current_context()]
    contexts = list(ctx) if isinstance(ctx, list | tuple) else [ctx]
    if not contexts:
        raise ValueError("ctx is empty: the head needs at least one context")
    if not all(isinstance(context, mx.Context) for context in contexts):
        raise TypeError(f"ctx must be an mx.Context or a list of them, not {ctx!r}")
    return contexts


def per_device(
    name: str, value: Any, contexts: Sequence[mx.Context], *, or_numpy: bool = False
) -> list[Any]:
    refuse_numpy_mode()
    parts = list(value) if isinstance(value, list | tuple) else [value]
    if len(parts) != len(contexts):
        raise ValueError(
            f"the head has {len(contexts)} contexts and needs as many arrays of {name}, "
            f"not {len(parts)}"
        )
    for number, (part, ctx) in enumerate(zip(parts, contexts, strict=True)):
        if or_numpy and isinstance(part, np.ndarray):
            continue
        if not isinstance(part, mx.nd.NDArray):
            raise TypeError(f"{name}[{number}] must be an NDArray, not {type(part).__name__}")
        if part.context != ctx:
            raise ValueError(f"{name}[{number}] is on {part.context}, and must be on {ctx}")
    return parts


def embedding_parts(value: Any, contexts: Sequence[mx.Context], options: Options) -> list[Any]:
    parts = per_device("embeddings", value, contexts)
    for part in parts:
        checks.embedding_shape(part.shape, options.width)
        options.product_dtype(dtype_name(part.dtype))
    return parts


def host_labels(
    value: Any,
    embeddings: list[Any],
    contexts: Sequence[mx.Context],
    options: Options,
    several: bool = False,
) -> np.ndarray:
    """Checked int64 labels, (b,) or (b, K). Unless they are NumPy's, this waits for the devices."""
    parts = per_device("labels", value, contexts, or_numpy=True)
    counts = [checks.labels_per_row(y.shape, x.shape, several) for y, x in zip(parts, embeddings)]
    if len(set(counts)) > 1:
        raise ValueError(f"each context needs the same number of labels a row, not {counts}")
    return host_classes(parts, options.labels, counts[0])


def host_classes(parts: list[Any], classes: checks.Classes, per_row: int = 1) -> np.ndarray:
    parts, shape = [part for part in parts if part.size], (-1,) if per_row == 1 else (-1, per_row)
    if not parts:
        return np.zeros(0, np.int64).reshape(shape)
    names = {dtype_name(part.dtype) for part in parts}
    for name in names:
        checks.label_type(name, classes.number)
    wide = "float64" if any(name.startswith("float") for name in names) else "int64"
    if any(isinstance(part, np.ndarray) for part in parts):
        hosts = [part if isinstance(part, np.ndarray) else part.asnumpy() for part in parts]
        values = np.concatenate(hosts, axis=None, dtype=wide)
    else:
        values = _joined_on_host(parts, wide if len(names) > 1 else None).astype(wide)
    classes.check(values := values.reshape(shape))
    return values.astype(np.int64)


def _joined_on_host(parts: list[Any], dtype: str | None) -> np.ndarray:
    flat = [part if part.ndim == 1 else part.reshape(-1) for part in parts]
    if len(flat) == 1:
        return flat[0].asnumpy()
    flat = [part if dtype is None else part.astype(dtype) for part in flat]
    return mx.nd.concat(*(part.as_in_context(mx.cpu()) for part in flat), dim=0).asnumpy()
