"""Real processes on this machine stand for several machines."""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from mpsoftmax.face.training.recipe import FaceJob
from mpsoftmax.run import watch
from tests.face.training import runs
from tests.face.training.test_recipe import EXAMPLE
from tests.face.training.test_resume import FULL
from tests.gluon.test_mpi import LOOPBACK

MPIEXEC = Path(sys.executable).with_name("mpiexec")
STEADY = "--warmup 0 --schedule step --lr 0.01 --clip-norm 5"


def signal_at(number, step):
    FaceJob.learning_rate = runs.signalling(number, step)


def bad_input():
    def batches(self, start):
        raise ValueError("train.rec is cut short")

    FaceJob.batches = batches


def impatient():
    watch.SILENT_SECONDS = 3


def ends(ranks):
    return [rank.end() for rank in ranks]


def test_three_ranks_go_on_bit_for_bit_after_one_is_signalled_and_one_dies(tiny):
    flags = [*tiny, *FULL.split(), "--batch-size", "13", "--resume", "--output"]
    assert [status for status, _ in ends(runs.start_ranks([*flags, "whole"], 3))] == [0] * 3

    faults = {2: partial(signal_at, signal.SIGTERM, 3)}
    assert [status for status, _ in ends(runs.start_ranks([*flags, "run"], 3, faults))] == [143] * 3
    faults = {1: partial(signal_at, signal.SIGKILL, 6)}
    for status, line in ends(runs.start_ranks([*flags, "run"], 3, faults))[::2]:
        assert status == 1 and "no longer answers" in line and "--resume goes on" in line
    assert "rank 1 no longer" in Path("log0").read_text() and runs.steps_kept("run") == [3, 4]

    assert [status for status, _ in ends(runs.start_ranks([*flags, "run"], 3))] == [0] * 3
    runs.assert_same_run("run", "whole")
    longer = runs.start_ranks([*flags, "run", "--steps", "8"], 2)
    assert [status for status, _ in ends(longer)] == [0] * 2 and runs.steps_kept("run") == [7, 8]


def test_bad_input_on_one_rank_is_told_on_the_others(tiny):
    assert ends(runs.start_ranks(tiny, 2, {1: bad_input})) == [
        (1, "mpsoftmax: error: rank 1 failed: train.rec is cut short"),
        (1, "mpsoftmax: error: train.rec is cut short"),
    ]


def test_a_rank_that_falls_silent_ends_the_others(tiny):
    first, frozen = runs.start_ranks(
        tiny, 2, {0: impatient, 1: partial(signal_at, signal.SIGSTOP, 2)}
    )
    status, line = first.end()
    frozen.process.kill()
    assert status == 1 and "rank 1 no longer answers" in line


@pytest.mark.slow
def test_two_torchrun_nodes_follow_gluon(tiny, train):
    flags = f"{STEADY} --batch-size 13 --accumulate 2"
    train(f"{flags} --framework gluon --gpus 2 --output one")
    torchrun = "-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1"
    torchrun += f" --master-port {runs.free_port()} --node-rank"
    job = [EXAMPLE, *tiny[1:], *flags.split(), "--output", "two"]
    nodes = [subprocess.Popen([sys.executable, *torchrun.split(), n, *job]) for n in "01"]
    try:
        assert [node.wait(runs.PATIENCE) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert runs.losses("two") == pytest.approx(runs.losses("one"), rel=1e-4)


def mpiexec(*commands):
    """Each command is one process's flags."""
    words = [w for flags in commands for w in (":", "-n", "1", sys.executable, EXAMPLE, *flags)]
    return subprocess.run(
        [MPIEXEC, "-launcher", "fork", "-iface", "lo", *words[1:]],
        capture_output=True,
        text=True,
        env=os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1", "MPIEXEC_TIMEOUT": str(runs.PATIENCE)},
    )


def test_two_mpi_processes_of_4_follow_one_of_8_and_resume_from_it(tiny, train):
    flags = f"{STEADY} --loss adaface --sample-rate 0.7 --batch-size 19 --framework gluon"
    train(f"{flags} --gpus 8 --steps 6 --output one")
    train(f"{flags} --gpus 8 --steps 2 --output two")
    result = mpiexec(*[["--resume", "two", "--gpus", "4", "--steps", "4"]] * 2)
    assert result.returncode == 0 and result.stdout.count("Saved in") == 1, result.stderr
    train(f"{flags} --resume two --gpus 8 --steps 6")
    assert runs.losses("two") == pytest.approx(runs.losses("one"), rel=1e-4)


def test_bad_input_in_one_mpi_process_ends_both(tiny):
    result = mpiexec(tiny[1:], [*tiny[1:], "--data", "nowhere"])
    assert result.returncode != 0
    assert "nowhere does not exist (rank 1)" in result.stderr


@pytest.mark.slow
def test_adamw_on_two_ranks_goes_on_bit_for_bit_and_follows_gluon(tiny, train):
    flags = f"{STEADY} --optimizer adamw --lr 0.001 --weight-decay 0.5 --sample-rate 0.7 --resume"
    train(f"{flags} --framework gluon --gpus 2 --output gluon")
    for more in ("--output whole", "--output run --steps 2", "--output run"):
        ranks = runs.start_ranks([*tiny, *f"{flags} {more}".split()], 2)
        assert [status for status, _ in ends(ranks)] == [0, 0]
    runs.assert_same_run("run", "whole")
    assert runs.losses("gluon") == pytest.approx(runs.losses("whole"), rel=1e-4)
