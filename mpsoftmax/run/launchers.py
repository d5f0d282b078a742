"""Tells from the environment which launcher started this process, if it is one of several."""

import os

_TORCHRUN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
# The number of processes, as MPICH, Intel MPI and `srun --mpi=pmi2`, Open MPI and MVAPICH give it.
_MPI_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
# Under these, as with `srun --mpi=pmix`, only the MPI library can tell that number.
_MPI_RANKS = ("PMIX_RANK", "PMI_RANK", "PMI_ID")
# Not SLURM_NTASKS: a batch script has that too, though it runs only once.
_SRUN_SIZE = "SLURM_STEP_NUM_TASKS"
_OTHER_SIZES = ("WORLD_SIZE", _SRUN_SIZE, "DMLC_NUM_WORKER", "HOROVOD_SIZE")
_OTHER_RANKS = ("RANK", "LOCAL_RANK", "SLURM_PROCID")


def under_torchrun() -> bool:
    return all(name in os.environ for name in _TORCHRUN)


def under_mpiexec() -> bool:
    if sizes := [os.environ[name] for name in _MPI_SIZES if name in os.environ]:
        return any(size != "1" for size in sizes)
    return os.environ.get(_SRUN_SIZE) != "1" and any(name in os.environ for name in _MPI_RANKS)


def refuse_other_launchers() -> None:
    """Processes that cannot join each other would each train alone, and into one folder."""
    alone = dict.fromkeys(_OTHER_SIZES, "1") | dict.fromkeys(_OTHER_RANKS, "0")
    signs = [name for name in alone if os.environ.get(name, "") not in ("", "-1", alone[name])]
    if not signs:
        return
    missing = [name for name in _TORCHRUN if name not in os.environ]
    raise ValueError(
        f"this process is one of several ({', '.join(f'{n}={os.environ[n]}' for n in signs)}), "
        "but cannot join the others: for Gluon, use mpiexec or srun --mpi=pmi2; for PyTorch, use "
        f"torchrun or set {' and '.join(missing)}; to run alone, unset {' and '.join(signs)}"
    )
