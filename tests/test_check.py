import re

import pytest

from mpsoftmax import ArcFace, cli
from mpsoftmax.check import dense as packaged
from tests.conftest import HAS_CUDA
from tests.reference import assert_close, dense, make_problem


@pytest.mark.parametrize("margin", [ArcFace(), None])
def test_its_dense_model_is_the_tests_own(margin):
    problem = make_problem(20, 30, 8)
    problem.upstream[:] = 1
    for found, expected in zip(
        packaged.dense_step(*problem[:3], margin), dense(problem, margin=margin)
    ):
        assert_close(found, expected, 1e-9)


@pytest.mark.parametrize(
    ("framework", "gpus", "lines"),
    [
        ("gluon", "8", 8),
        ("torch", "1", 11 + 2 * HAS_CUDA),
        pytest.param("torch", "3", 11, marks=pytest.mark.slow),
    ],
)
def test_passes_and_prints_versions(framework, gpus, lines, capsys):
    assert cli.main(["check", "--gpus", gpus, "--framework", framework]) == 0
    output = capsys.readouterr().out
    assert output.count("  ok\n") == lines
    assert "numpy " in output
    assert re.search(rf"{framework} on {gpus} [CG]PU (rank|context)", output)


def test_fails_on_a_wrong_gradient(monkeypatch, capsys):
    target = ArcFace._target

    def steeper(margin, f, cosine, inputs):
        value = target(margin, f, cosine, inputs)
        return value + (value - f._f.stop_gradient(value)) * 0.001

    monkeypatch.setattr(ArcFace, "_target", steeper)
    assert cli.main(["check", "--cpu", "--gpus", "2", "--framework", "gluon"]) == 1
    assert capsys.readouterr().out.count("FAILED") == 5


@pytest.mark.parametrize(
    ("target", "fault", "failed"),
    [
        ("engines.tensor_ops.TensorOps.winners", lambda _, a, n, first: a[:n].int() * 0, "Draws"),
        ("check.torch_training.load_optimizer", lambda *_: None, "Sampling, save and load"),
        (
            "torch.step.recompute.DeviceSamplingState.next_key_on",
            lambda *_: 7,
            "Sampling, fixed_batch",
        ),
    ],
    ids=["wrong draws", "lost momentum", "the same sample again"],
)
def test_fails_on_a_fault_that_only_later_steps_show(target, fault, failed, monkeypatch, capsys):
    monkeypatch.setattr(f"mpsoftmax.{target}", fault)
    assert cli.main(["check", "--cpu", "--gpus", "1", "--framework", "torch"]) == 1
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "FAILED" in line)
    assert line.startswith(failed)
