"""What only NCCL between ranks can show. Tests of other files run under it too."""

import os
import socket
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

from mpsoftmax.torch import ArcFace, ShardSGD, keep_sharded
from mpsoftmax.torch.distributed import listener
from tests.torch.ranks import environment_of, join_group, on_ranks, run_ranks
from tests.torch.wrapped import SGD, Dense, Model, my_batch, train

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("named", [True, False], ids=["nccl named", "no backend named"])
@on_ranks(3, ["nccl"], joined=False)
def test_a_late_rank_is_waited_for(named):
    join_group(backend="nccl" if named else None)
    model = Model(margin=ArcFace(scale=8))
    dense, ddp, optimizers = Dense(model), DDP(keep_sharded(model)), model.make_optimizers(True)
    for step in range(8):
        # First its host is late, and then its GPU.
        if step == 2 and dist.get_rank() == 1:
            time.sleep(2)
        loss = ddp(*my_batch(step, 29))
        if step == 6 and dist.get_rank() == 2:
            torch.cuda._sleep(4_000_000_000)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    dense.train(range(8)).assert_equals(model)


@on_ranks(3, ["nccl"])
def test_a_step_inside_the_users_own_graph():
    model = Model(margin=ArcFace(scale=8), fixed_batch=True)
    dense, graph, (x, y) = Dense(model), torch.cuda.CUDAGraph(), my_batch(0, 29)
    trunk = torch.optim.SGD(model.trunk.parameters(), **SGD)
    head = ShardSGD(model.head, **SGD | {"lr": torch.tensor(SGD["lr"], device="cuda")})

    def step():
        model(x, y).backward()
        for parameter in model.trunk.parameters():
            dist.all_reduce(parameter.grad.div_(3))
        for optimizer in (trunk, head):
            optimizer.step()
            optimizer.zero_grad()

    batches = [my_batch(number, 29) for number in range(6)]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for number, batch in enumerate(batches):
            for static, array in zip((x, y), batch):
                static.copy_(array)
            if number == 2:
                with torch.cuda.graph(graph, stream=stream):
                    step()
            (step if number < 2 else graph.replay)()
    stream.synchronize()
    dense.train(range(6)).assert_equals(model)


def fail_inside_the_head(folder):
    listener.GRACE_SECONDS = 1
    model = Model()
    ddp, optimizers = DDP(keep_sharded(model)), model.make_optimizers(True)
    train(ddp, optimizers, range(1))

    def fail(*arguments):
        raise torch.OutOfMemoryError("no room")

    if dist.get_rank() == 1:
        model.head._state.shard(list(model.head.parameters())).engine.exponentials = fail
    started = time.monotonic()
    try:
        train(ddp, optimizers, range(1, 9))
        torch.cuda.synchronize()
    except RuntimeError:
        (folder / str(dist.get_rank())).write_text(str(time.monotonic() - started))
    # The rank stays alive, as it would in a debugger, so that only its word can free the others.
    while len(list(folder.iterdir())) < 3 and time.monotonic() < started + 40:
        time.sleep(0.1)
    os._exit(1)


def test_a_failing_rank_frees_those_that_wait_in_a_collective(tmp_path):
    assert run_ranks(fail_inside_the_head, 3, "nccl", exits=True, folder=tmp_path) == [1] * 3
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "2"]


def test_check_passes_on_three_ranks():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    launch = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "3"}
    launch |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "test"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "mpsoftmax", "check"],
            env=os.environ | launch | environment_of(rank, "nccl") | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(3)
    ]
    try:
        output = processes[0].communicate(timeout=300)[0]
        assert [process.wait(60) for process in processes] == [0] * 3, output
    finally:
        for process in processes:
            process.kill()
    assert "torch on 3 GPU ranks" in output
