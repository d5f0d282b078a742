"""Gluon's processes under mpiexec."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mpsoftmax.run.errors import error_line


def world() -> Any:
    from mpi4py import MPI

    if MPI.COMM_WORLD.size == 1:
        raise ValueError(
            "this process is one of several, but MPI finds no others: this mpiexec or srun does "
            "not belong to the MPI library that mpi4py uses"
        )
    return MPI.COMM_WORLD


def place() -> dict[str, int]:
    """Every process calls this."""
    from mpi4py import MPI

    comm, machine = world(), MPI.Get_processor_name()
    local_rank = comm.allgather(machine)[: comm.rank].count(machine)
    return {"rank": comm.rank, "local_rank": local_rank, "world_size": comm.size}


@contextmanager
def aborting_on_error() -> Iterator[None]:
    """A process that merely raised would wait for the others at its exit, and they for it."""
    comm = world()
    try:
        yield
    except BaseException as error:
        print(f"\n{error_line(error)} (rank {comm.rank})", file=sys.stderr, flush=True)
        time.sleep(0.5)  # mpiexec drops output that is still on its way.
        comm.Abort(1)
        os._exit(1)  # MPICH may return before the launcher has ended this process.
