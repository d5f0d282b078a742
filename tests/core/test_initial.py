import numpy as np

from mpsoftmax.core import initial


def test_each_stream_has_its_own_values_while_the_buffers_are_reused(monkeypatch):
    monkeypatch.setattr(initial, "_STREAM_ELEMENTS", 12)
    monkeypatch.setattr(initial, "_STREAMS_AT_ONCE", 2)
    chunks = [(rows, values.copy()) for rows, values in initial.random_rows(7, range(5, 70), 4)]
    streams = [np.random.default_rng([7, n]).standard_normal((3, 4), np.float32) for n in range(24)]
    assert [row for rows, _ in chunks for row in rows] == list(range(5, 70))
    np.testing.assert_array_equal(
        np.concatenate([values for _, values in chunks]),
        np.concatenate(streams)[5:70] * np.float32(initial.DEFAULT_STD),
    )
