"""Subgroups, timeouts and a rank that fails, in real processes."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from mpsoftmax.torch import ArcFace, ShardedSoftmaxHead, ShardSGD, compat, save_optimizer
from mpsoftmax.torch.distributed import hosts, listener
from tests.reference import assert_close, dense, make_problem
from tests.torch.harness import DEVICE
from tests.torch.ranks import on_ranks, wait_for

PROBLEM = make_problem(6, 20, 8)


def call(head, rows):
    return head(torch.tensor(PROBLEM.x[rows]), torch.tensor(PROBLEM.y[rows]), "none")


@on_ranks(3, ["gloo"])
def test_a_subgroup_after_a_group_that_not_all_belong_to():
    rank = dist.get_rank()
    dist.new_group([0])
    group = dist.new_group([0, 2], timeout=timedelta(seconds=77))
    if rank != 1:
        assert compat.timeout_of(group) == timedelta(seconds=77)
        head = ShardedSoftmaxHead(20, 8, margin=ArcFace(), process_group=group)
        head.set_weight(PROBLEM.weight)
        rows = slice(0, 4) if rank == 0 else slice(4, 6)
        assert (head.process_group, len(head.weight)) == (group, 10)
        assert_close(call(head, rows), dense(PROBLEM, margin=ArcFace()).losses[rows])


@on_ranks(3, ["gloo"])
def test_a_rank_that_never_makes_the_head_times_out():
    # A group with so short a timeout might itself fail to connect.
    compat.timeout_of = lambda group: timedelta(seconds=0.5)
    if dist.get_rank():
        with pytest.raises(RuntimeError, match="GLOO_SOCKET_IFNAME"):
            ShardedSoftmaxHead(20, 8)


@on_ranks(3, ["gloo"])
def test_a_rank_that_runs_out_of_memory_is_named_by_the_others():
    rank = dist.get_rank()
    listener.POLL_SECONDS = 0.05
    hosts._WAIT_SLICE = timedelta(seconds=0.1)
    head = ShardedSoftmaxHead(20, 8, process_group=dist.new_group([0, 1, 2]))

    def fail(*arguments):
        raise torch.OutOfMemoryError("no room")

    # If all fail at the same point, all may go on.
    with pytest.MonkeyPatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(head._state.shard(list(head.parameters())).engine, "exponentials", fail)
        call(head, slice(2))
    wait_for(lambda: head._state.ranks.failures._failures == 3)
    listener.GRACE_SECONDS = 0.2
    time.sleep(0.5)
    assert call(head, slice(2)).isfinite().all()
    if rank == 1:
        head._state.shard(list(head.parameters())).engine.exponentials = fail
    with pytest.raises(RuntimeError, match="no room" if rank == 1 else "rank 1 failed.*no room"):
        call(head, slice(2))


def hurry():
    listener.POLL_SECONDS, listener.ABSENT_SECONDS = 0.05, 0.3
    hosts._WAIT_SLICE = timedelta(seconds=0.1)


@on_ranks(3)
def test_a_method_that_only_one_rank_calls_is_named(tmp_path):
    hurry()
    head, first = ShardedSoftmaxHead(20, 8, device=DEVICE), dist.get_rank() == 0
    optimizer = ShardSGD(head, 0.1)
    x, y = torch.ones(1, 8, device=DEVICE), torch.ones(1, device=DEVICE).long()
    head(x, y).backward()
    lone = {
        "head.save": lambda: head.save(tmp_path),
        "head.get_weight": head.get_weight,
        "save_optimizer": lambda: save_optimizer(head, optimizer, tmp_path),
        "clip_grad_norm_": lambda: torch.nn.utils.clip_grad_norm_(head.parameters(), 1),
    }
    for name, method in lone.items():
        with pytest.raises(ValueError, match=f"rank 0 is in {name}.* rank 1 in a call of the head"):
            method() if first else head(x, y)
    if first:
        with pytest.raises(RuntimeError, match=r"head\.save, but rank . has gone on to another"):
            head.save(tmp_path)
    dist.barrier()


@on_ranks(2, ["gloo"])
def test_a_rank_that_is_only_late_is_waited_for():
    hurry()
    head = ShardedSoftmaxHead(20, 8)
    # Gloo counts this as more collectives on rank 0 than on the others.
    dist.monitored_barrier()
    time.sleep(1.5 * (dist.get_rank() == 0))
    assert head.get_weight().shape == (20, 8)
