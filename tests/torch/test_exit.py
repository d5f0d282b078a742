"""How real programs end. The other tests' processes leave without shutting Python down.

A thread that needs the interpreter while it shuts down aborts the process, but only rarely. So each
rank checks that no such thread is left at all.
"""

import atexit
import gc
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names from /proc"),
]


def gloo_workers():
    workers = set()
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # It has just ended.
            if (thread / "comm").read_text().startswith("pt_gloo_run"):
                workers.add(thread.name)
    return workers


def wait_for(condition):
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def train(head):
    head(torch.ones(2, 8, requires_grad=True), torch.tensor([1, 30])).backward()
    return head.predict(torch.ones(1, 8))


def the_group_is_destroyed(head, rank, folder):
    train(head)
    dist.destroy_process_group()
    users_workers.clear()


def the_group_is_left_open(head, rank, folder):
    train(head)
    # Its threads stay, so they must hold none of the head's tensors.
    assert set(compat.collectives_issued().values()) == {0}


def a_last_save_by_the_rank_that_holds_the_store(head, rank, folder):
    the_group_is_destroyed(head, rank, folder)
    if rank == 0:
        time.sleep(0.5)
        torch.save(head.state_dict(), folder / "file")
        assert torch.load(folder / "file")["weight"].shape == (31, 8)


def a_rank_gives_up_on_a_collective(head, rank, folder):
    """The other one stays until it has gone, so nothing ends that collective for it."""
    if rank == 1:
        head._state.ranks.hosts.start_meeting("a call", [])
        raise KeyError("on purpose")
    wait_for((folder / "1 has gone").exists)


def a_rank_fails_while_it_sends_its_rows(head, rank, folder):
    if rank == 1:
        row_server.SETTLING_SECONDS["cpu"] = 0
        threads = threading.active_count()
        (folder / "counted").touch()
        wait_for(lambda: threading.active_count() > threads)
        raise KeyError("on purpose")
    wait_for((folder / "counted").exists)
    # This rank asks for the rows, and never takes them.
    row_server.RowServer._receive = lambda *_: wait_for((folder / "1 has gone").exists)
    head.state_dict()["weight"].clone()


STATUSES = {
    the_group_is_destroyed: [0, 0],
    the_group_is_left_open: [0, 0],
    a_last_save_by_the_rank_that_holds_the_store: [0, 0],
    a_rank_gives_up_on_a_collective: [0, 1],
    a_rank_fails_while_it_sends_its_rows: [0, 1],
}


def test_no_thread_of_ours_outlives_the_program(tmp_path):
    command = [sys.executable, __file__, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "TCPStore" not in done.stderr, done.stderr


def leave_loudly_if_threads_are_left():
    if "users_workers" not in globals():
        return
    # A thread that has been joined stays in /proc for a moment.
    try:
        wait_for(lambda: gloo_workers() == users_workers)
    except AssertionError:
        os._exit(71)
    if threading.active_count() > 1:
        os._exit(72)


def join_group(rank, server):
    """Rank 0 holds the store, as it does without torchrun."""
    address = server.getsockname()
    own = {"is_master": True, "master_listen_fd": server.detach()} if rank == 0 else {}
    server.close()
    dist.init_process_group("gloo", store=dist.TCPStore(*address, **own), rank=rank, world_size=2)
    wait_for(lambda: len(gloo_workers()) >= 2)


def fork_ranks(scenario, folder):
    """The result is each child's rank, and None in the parent once they have ended."""
    children, statuses = [], [None, None]
    with socket.create_server(("127.0.0.1", 0)) as server:
        for rank in range(2):
            children.append(os.fork())
            if not children[-1]:
                join_group(rank, server)
                return rank
    for rank in (1, 0):
        statuses[rank] = os.waitstatus_to_exitcode(os.waitpid(children[rank], 0)[1])
        (folder / f"{rank} has gone").touch()
    assert statuses == STATUSES[scenario], (scenario, statuses)
    return None


if __name__ == "__main__":
    # Before the import, so that it runs after the package's own handler.
    atexit.register(leave_loudly_if_threads_are_left)

    import torch
    import torch._dynamo
    import torch.distributed as dist

    from mpsoftmax.torch import ShardedSoftmaxHead, compat
    from mpsoftmax.torch.distributed import listener
    from mpsoftmax.torch.saving import row_server

    torch.set_num_threads(1)
    # So long does rank 0 keep the store for a slow rank.
    listener.ABSENT_SECONDS = 100
    gc.freeze()  # Each rank then ends a second sooner.
    for scenario in STATUSES:
        (folder := Path(sys.argv[1], scenario.__name__)).mkdir()
        if (rank := fork_ranks(scenario, folder)) is not None:
            users_workers = gloo_workers()
            scenario(head := ShardedSoftmaxHead(31, 8), rank, folder)
            break
