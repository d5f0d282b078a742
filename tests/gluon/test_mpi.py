"""Two real processes on this machine, started once, against one process with all 8 contexts."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("mxnet")
pytest.importorskip("mpi4py")

from mpsoftmax import AdaFace, ShardedSoftmaxHead
from tests.gluon import mpi_worker
from tests.gluon.models import CLASSES, WIDTH, start
from tests.gluon.mpi_worker import SCENARIOS, Place
from tests.reference import assert_close

LOOPBACK = {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo", "UCX_TLS": "self,sm"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mpi")


@pytest.fixture(scope="module")
def alone(folder):
    return {scenario.__name__: scenario(Place(folder)) for scenario in SCENARIOS}


@pytest.fixture(scope="module")
def ranks(folder, alone):
    mpiexec = [Path(sys.executable).with_name("mpiexec"), "-launcher", "fork", "-iface", "lo"]
    subprocess.run(
        [*mpiexec, "-n", "2", sys.executable, "-m", "mpi4py", "-m", mpi_worker.__name__, folder],
        cwd=Path(__file__).parents[2],
        env=os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1", "MPIEXEC_TIMEOUT": "300"},
        check=True,
    )
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(2)]


def assert_follow(results, expected):
    first, second = results
    for *parts, whole in zip(first["parts"], second["parts"], expected["parts"], strict=True):
        assert_close(np.concatenate(parts), whole)
    np.testing.assert_equal(first["whole"], second["whole"])
    for ours, theirs in zip(first["whole"], expected["whole"], strict=True):
        origin = start(CLASSES, WIDTH) if ours.shape == (CLASSES, WIDTH) else 0
        assert_close(ours - origin, theirs - origin)


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in SCENARIOS])
def test_two_processes_with_4_contexts_follow_one_with_8(name, ranks, alone):
    assert_follow([results[name] for results in ranks], alone[name])


def test_processes_may_have_different_numbers_of_contexts(ranks, alone):
    assert_follow([results["uneven"] for results in ranks], alone["lamb_with_a_bias_and_smoothing"])


def test_the_trunks_copies_stay_identical(ranks):
    copies = np.concatenate([results["a_process_without_rows"]["parts"][-1] for results in ranks])
    assert len(copies) == 8 and (copies == copies[0]).all()


def test_one_process_resumes_what_two_saved(ranks, alone, folder):
    place, saved = Place(folder), folder / "together"
    model = place.model("adam", {"learning_rate": 0.05}, margin=AdaFace(scale=8))
    place.train(model, [0])
    resumed = place.model("adam", margin=AdaFace(scale=8))
    resumed.trunk.weight.set_data(model.trunk.weight.data(model.ctx[0]))
    resumed.head.load(saved)
    resumed.trainer.load_states(saved)
    assert_follow([results["resumed"] for results in ranks], place.train(resumed, [1]))
    assert {path.name.split("-")[2] for path in saved.glob("trainer-*")} == {"0", "1"}


def test_one_bad_row_skips_the_step_in_both(ranks):
    for skipped, before, after in (results["skipped_step"] for results in ranks):
        assert skipped == "the embeddings on cpu(3) of rank 1"
        np.testing.assert_equal(after, before)


def test_float16_gradients_are_summed(ranks, folder):
    first, second = (results["half_gradient"] for results in ranks)
    assert first.dtype == np.float16 and np.array_equal(first, second)
    assert_close(first, mpi_worker.half_gradient(Place(folder)), 2e-3)


MESSAGES = {
    "label": r"ValueError: .*label \d+ in row 0",
    "token": r"ValueError: .*token -\d+ in row 0",
    "arrays": "ValueError: .*needs as many arrays of embeddings, not 3",
    "k": "ValueError: k must be the same .* 1 on rank 0 but 2 on rank 1",
    "weight": r"ValueError: .*must have shape \(37, 6\), not \(38, 6\)",
    "classes": "ValueError: num_classes .* 9 on rank 0 but 10 on rank 1",
    "option": "ValueError: .*sample_rate must be .* not 2",
    "optimizer": "ValueError: .*Nadam",
    "comm": "ValueError: .*the same comm",
    "states": "ValueError: .*absent holds no trainer checkpoint",
    "order": "RuntimeError: rank 0 is in predict and rank 1 in get_weight",
    "file": "ValueError: .*use head.save",
    "symbol": "ValueError: .*does not support comm",
    "stale": r"UserWarning: on rank 1: the gradient of \w+ on cpu\(0\)",
    "batch": "ValueError: .*batch_size .* must be the same",
}


@pytest.mark.parametrize("mistake", MESSAGES)
def test_a_mistake_in_one_process_raises_in_both(mistake, ranks):
    for raised, unchanged in (results["mistakes"] for results in ranks):
        assert re.match(MESSAGES[mistake], raised[mistake]), raised[mistake]
        assert unchanged


def test_comm_must_be_a_communicator():
    with pytest.raises(TypeError, match="comm must be an mpi4py communicator or None, not 2"):
        ShardedSoftmaxHead(9, 2, comm=2)
