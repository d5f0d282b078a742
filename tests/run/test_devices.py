import pytest

from mpsoftmax.run import devices
from mpsoftmax.run.config import RunConfig
from mpsoftmax.run.devices import Devices


@pytest.fixture
def choose(monkeypatch):
    def choose(machine, cpu_will_do=False, **options):
        monkeypatch.setattr(devices, "_installed_frameworks", lambda: list(machine))
        monkeypatch.setattr(devices, "count_gpus", machine.__getitem__)
        return devices.choose_devices(RunConfig(steps=1, **options), cpu_will_do)

    return choose


@pytest.mark.parametrize(
    ("machine", "options", "expected"),
    [
        ({"gluon": 8, "torch": 8}, {}, Devices("gluon", 8, True)),
        ({"gluon": 0, "torch": 8}, {"gpus": 2}, Devices("torch", 2, True)),
        ({"gluon": 8, "torch": 8}, {"framework": "torch"}, Devices("torch", 8, True)),
        ({"gluon": 0, "torch": 8}, {"gpus": 3, "cpu": True}, Devices("gluon", 3, False)),
        ({"torch": 0}, {"cpu": True}, Devices("torch", 1, False)),
    ],
)
def test_the_framework_that_can_use_the_gpus_is_chosen(choose, machine, options, expected):
    assert choose(machine, **options) == expected


def test_the_demonstration_falls_back_to_the_cpu_and_says_so(choose, capsys):
    assert choose({"gluon": 0, "torch": 0}, True, gpus=8) == Devices("gluon", 8, False)
    assert capsys.readouterr() == ("", "No GPUs found: using 8 CPU contexts.\n")


def test_too_few_gpus_is_otherwise_an_error(choose):
    with pytest.raises(ValueError, match="needs 8 GPUs, but PyTorch can use 4; pass --cpu"):
        choose({"gluon": 0, "torch": 4}, gpus=8)


def test_torchrun_decides_the_framework_and_the_ranks(choose, monkeypatch):
    for name, value in {"RANK": 5, "LOCAL_RANK": 1, "WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 4}.items():
        monkeypatch.setenv(name, str(value))
    machine = {"gluon": 4, "torch": 4}
    assert choose(machine) == Devices("torch", 4, True, rank=5, local_rank=1, world_size=8)
    with pytest.raises(ValueError, match="gpus is 2, but torchrun started 4"):
        choose(machine, gpus=2)
    with pytest.raises(ValueError, match="use mpiexec, not torchrun"):
        choose(machine, framework="gluon")


def set_environment(monkeypatch, settings):
    for setting in settings.split():
        monkeypatch.setenv(*setting.split("="))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("RANK=0 WORLD_SIZE=2", "WORLD_SIZE=2.* set LOCAL_RANK and LOCAL_WORLD_SIZE"),
        ("RANK=1 LOCAL_RANK=1 WORLD_SIZE=2", "set LOCAL_WORLD_SIZE"),
        ("LOCAL_RANK=3", "LOCAL_RANK=3"),
        ("SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0", "to run alone, unset SLURM_STEP_NUM_TASKS"),
        ("SLURM_NTASKS=2 SLURM_PROCID=1", "SLURM_PROCID=1"),
        ("DMLC_NUM_WORKER=4", "DMLC_NUM_WORKER=4"),
    ],
)
def test_one_of_several_processes_does_not_train_alone(choose, monkeypatch, settings, message):
    set_environment(monkeypatch, settings)
    with pytest.raises(ValueError, match=f"one of several .*{message}"):
        choose({"gluon": 1, "torch": 1})


@pytest.mark.parametrize(
    ("settings", "world_size"),
    [
        ("PMIX_RANK=0 SLURM_STEP_NUM_TASKS=2", 2),
        ("PMIX_RANK=0", 2),
        ("PMI_SIZE=2 PMI_RANK=0 SLURM_STEP_NUM_TASKS=1", 2),
        ("MV2_COMM_WORLD_SIZE=2", 2),
        ("PMIX_RANK=0 SLURM_STEP_NUM_TASKS=1", 1),
        ("PMIX_RANK=0 OMPI_COMM_WORLD_SIZE=1", 1),
        ("SLURM_NTASKS=8 SLURM_PROCID=0", 1),  # The script that sbatch runs.
        ("RANK=0 WORLD_SIZE=1 LOCAL_RANK=-1", 1),
    ],
)
def test_mpi_is_asked_only_where_there_may_be_others(choose, monkeypatch, settings, world_size):
    set_environment(monkeypatch, settings)
    monkeypatch.setattr(devices.mpi, "place", lambda: {"world_size": 2})
    assert choose({"gluon": 1, "torch": 1}).world_size == world_size
