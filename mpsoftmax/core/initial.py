"""Random weights that are the same at any shard count, in any framework."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mpsoftmax.core.partition import as_slice, blocks_of, overlap

DEFAULT_STD = 0.01
# Each run of this many elements has its own random stream. Every seed's weights depend on it.
_STREAM_ELEMENTS = 2**18
_STREAMS_AT_ONCE = 64
# With two chunks under way, no core waits for the slowest one of the first.
_BUFFERS = 3


def random_rows(
    seed: int,
    classes: range,
    width: int,
    std: float = DEFAULT_STD,
    uniform: bool = False,
    empty: Callable[[tuple[int, ...]], np.ndarray] | None = None,
) -> Iterator[tuple[range, np.ndarray]]:
    """The rows `classes` of a zero-mean matrix, some 64 MiB at a time.

    All cores draw the next chunks while the caller uses this one, whose array is then overwritten.
    `empty` makes the float32 memory for them, if NumPy's own will not do.
    """
    stream_rows = max(1, _STREAM_ELEMENTS // width)
    all_streams = range(classes.start // stream_rows, (classes.stop - 1) // stream_rows + 1)
    chunks = blocks_of(all_streams, _STREAMS_AT_ONCE)
    ahead = min(_BUFFERS, len(chunks))
    shape = (ahead, len(chunks[0]), stream_rows, width)
    buffers = np.empty(shape, np.float32) if empty is None else empty(shape)

    def draw(stream: int, out: np.ndarray) -> None:
        generator = np.random.default_rng([seed, stream])
        if uniform:
            generator.random(dtype=np.float32, out=out)
            out -= np.float32(0.5)
            out *= np.float32(12**0.5)
        else:
            generator.standard_normal(dtype=np.float32, out=out)
        out *= np.float32(std)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        drawing = [pool.map(draw, streams, out) for streams, out in zip(chunks, buffers)]
        for number, streams in enumerate(chunks):
            out = buffers[number % ahead]
            list(drawing.pop(0))
            drawn = range(streams.start * stream_rows, streams.stop * stream_rows)
            rows = overlap(drawn, classes)
            yield rows, out.reshape(-1, width)[as_slice(rows, drawn.start)]
            if number + ahead < len(chunks):
                drawing.append(pool.map(draw, chunks[number + ahead], out))
