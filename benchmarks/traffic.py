"""Bytes that a PyTorch head's ranks exchange in a step, counted over real gloo processes.

python -m benchmarks.traffic
"""

import json
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from mpsoftmax.torch import ArcFace, ShardedSoftmaxHead, ShardSGD
from mpsoftmax.torch.distributed import collectives

RANKS, ROWS, WIDTH = 8, 128, 512


def count(rank: int, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, rank=rank, world_size=RANKS)
    received: list[int] = []

    def counted(collective):
        def call(ranks: collectives.Ranks, output: torch.Tensor, *rest):
            # A rank's own part does not travel.
            received.append(output.nbytes * (RANKS - 1) // RANKS)
            return collective(ranks, output, *rest)

        return call

    collectives.Ranks.all_gather = counted(collectives.Ranks.all_gather)
    collectives.Ranks.all_to_all = counted(collectives.Ranks.all_to_all)
    for classes in (1_000, 50_000):
        head = ShardedSoftmaxHead(classes, WIDTH, margin=ArcFace())
        optimizer = ShardSGD(head, lr=0.1)
        received.clear()
        head(
            torch.randn(ROWS, WIDTH, requires_grad=True), torch.randint(classes, (ROWS,))
        ).backward()
        optimizer.step()
        if rank == 0:
            print(json.dumps({"classes": classes, "bytes": sum(received), "collectives": received}))
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(count, (Path(folder, "store").as_uri(),), RANKS)
