import os
import select
import signal
import subprocess
import sys
import time

import pytest

from mpsoftmax.face.data.workers import run_tasks


def identify(task, buffer):
    return os.getpid(), sorted({"mxnet", "torch"} & set(sys.modules))


def divide(task, buffer):
    return 1 / task


def die(task, buffer):
    os._exit(3)


def hang(task, buffer):
    print("started", flush=True)
    time.sleep(120)


def test_workers_are_fresh_and_end_with_the_generator(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", sys)
    results = run_tasks(identify, range(100), workers=2)
    (first, loaded), (second, _) = next(results)[2], next(results)[2]
    assert loaded == []
    assert len({first, second, os.getpid()}) == 3
    results.close()
    for pid in (first, second):
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_worker_outlasts_sigterm_so_that_the_trainer_can_save():
    results = run_tasks(identify, range(20), workers=1)
    pid, _ = next(results)[2]
    os.kill(pid, signal.SIGTERM)
    assert [task for task, _, _ in results] == list(range(1, 20))


def test_an_error_in_a_worker_arrives_with_its_traceback():
    with pytest.raises(RuntimeError, match=r"(?s)in divide.*ZeroDivisionError"):
        list(run_tasks(divide, [1, 0, 1], workers=1))


def test_a_dead_worker_is_an_error_not_a_hang():
    with pytest.raises(ChildProcessError, match="died with status 3"):
        list(run_tasks(die, range(9), workers=1))


def test_a_busy_worker_ends_when_its_parent_is_killed():
    program = f"from {__name__} import hang, run_tasks; list(run_tasks(hang, [0], 1))"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"started\n"
        parent.kill()
        # The worker shares the pipe, which therefore ends only when the worker does.
        assert select.select([parent.stdout], [], [], 60)[0]
        assert parent.stdout.read() == b""
