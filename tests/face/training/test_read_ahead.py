import threading

import pytest

from mpsoftmax.face.training.read_ahead import read_ahead
from tests.face.training import runs


def test_it_stays_one_ahead_and_closes_its_source():
    events = []

    def numbers():
        try:
            for number in range(9):
                events.append(number)
                yield number
        finally:
            events.append("closed")

    ahead = read_ahead(numbers())
    assert [next(ahead), next(ahead)] == [0, 1]
    ahead.close()
    runs.wait_until(lambda: "closed" in events)
    assert events == [0, 1, 2, "closed"]


def test_an_error_comes_in_its_turn():
    ahead = read_ahead(1 / number for number in (1, 2, 0, 4))
    assert [next(ahead), next(ahead)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(ahead)


def test_a_read_that_hangs_does_not_stop_it_from_closing():
    released = threading.Event()
    ahead = read_ahead(number or released.wait() for number in (1, 0))
    assert next(ahead) == 1
    ahead.close()
    assert list(ahead) == []
    released.set()


def test_a_run_with_workers_equals_one_without(train):
    for workers in (0, 1):
        train(f"--framework torch --accumulate 2 --workers {workers} --output run{workers}")
    runs.assert_same_run("run1", "run0")
