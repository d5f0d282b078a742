"""Random weights that are the same at any shard count, in any framework."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mpsoftmax.core.partition import as_slice, blocks_of, overlap

DEFAULT_STD = 0.01
# Each run of this many elements has its own random stream. Every seed's weights depend on it.
_STREAM_ELEMENTS = 2**18
_STREAMS_AT_ONCE = 64


def random_rows(
    seed: int, classes: range, width: int, std: float = DEFAULT_STD, uniform: bool = False
) -> Iterator[tuple[range, np.ndarray]]:
    """The rows `classes` of a zero-mean matrix, some 64 MiB at a time."""
    stream_rows = max(1, _STREAM_ELEMENTS // width)

    def draw(stream: int) -> np.ndarray:
        generator = np.random.default_rng([seed, stream])
        shape = (stream_rows, width)
        if uniform:
            values = (generator.random(shape, np.float32) - np.float32(0.5)) * np.float32(12**0.5)
        else:
            values = generator.standard_normal(shape, np.float32)
        rows = range(stream * stream_rows, (stream + 1) * stream_rows)
        return values[as_slice(overlap(rows, classes), rows.start)] * np.float32(std)

    all_streams = range(classes.start // stream_rows, (classes.stop - 1) // stream_rows + 1)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for streams in blocks_of(all_streams, _STREAMS_AT_ONCE):
            rows = range(streams.start * stream_rows, streams.stop * stream_rows)
            yield overlap(rows, classes), np.concatenate(list(pool.map(draw, streams)))
