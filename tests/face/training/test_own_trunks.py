"""A user's trunk and a fine-tuned MXNet graph, from training to export."""

import json
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from mpsoftmax import cli
from mpsoftmax.face.training.recipe import FaceJob
from mpsoftmax.face.trunks.store import load_model
from mpsoftmax.face.verification.models import ModelOptions, open_model
from tests.face.training import runs
from tests.face.trunks.samples import relative_error, write_symbol

TORCH, GLUON = "tests.face.trunks.own_torch:Network", "tests.face.trunks.own_gluon:network"
PIXELS = np.random.default_rng(0).integers(0, 256, (5, 3, 16, 20), np.uint8)
SLOW = pytest.mark.slow


@pytest.fixture
def stop_and_resume(tiny, train, monkeypatch):
    def stop_and_resume(flags, again, between=lambda: None):
        """A run that is stopped half way must end as the one that was not."""
        summary = train(f"{flags} --output whole")
        with monkeypatch.context() as patch:
            patch.setattr(FaceJob, "learning_rate", runs.signalling(signal.SIGTERM, 2))
            assert cli.main([*tiny, *flags.split(), "--output", "run"]) == 128 + signal.SIGTERM
        between()
        train(f"--resume run {again}")
        assert runs.metric_lines("run") == runs.metric_lines("whole")
        trunk = again.partition("--trunk ")[2] or None
        np.testing.assert_equal(*(load_model(run, trunk).weights for run in ("run", "whole")))
        return summary

    return stop_and_resume


@pytest.mark.parametrize(("trunk", "framework"), [(TORCH, "torch"), (GLUON, "gluon")])
def test_a_users_trunk_picks_its_framework_learns_and_resumes(stop_and_resume, trunk, framework):
    flags = f"--image-size 16 20 --steps 12 --augment off --pairs pairs.txt --trunk {trunk}"
    summary = stop_and_resume(flags, again=flags)
    assert summary["framework"] == framework
    assert summary["loss_last"] < summary["loss_first"] / 2


@pytest.mark.parametrize("trunk", [pytest.param(TORCH, marks=SLOW), GLUON])
def test_a_users_trunk_on_two_devices_exports(train, trunk):
    train(f"--trunk {trunk} --gpus 2 --image-size 16 20 --output run")
    embed, size, _ = open_model(Path("run"), trunk=trunk)
    assert size == (16, 20)
    for file in ("a.onnx", "a-symbol.json"):
        status = cli.main(["export", "run", "--trunk", trunk, "--output", file])
        assert status == (trunk == TORCH and file != "a.onnx")
        if status == 0:
            assert relative_error(open_model(Path(file))[0](PIXELS), embed(PIXELS)) < 1e-5


def test_only_the_command_line_imports_code(train, refusal, capfd, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("my_trunk.py").write_text("from tests.face.trunks.own_torch import linear\n")
    train("--trunk my_trunk:linear --output run")
    del sys.modules["my_trunk"]
    for flags in ("--resume run", "--config run/config.yaml --output b", "--init run"):
        assert "pass --trunk my_trunk:linear" in refusal(flags)
    assert cli.main(["export", "run", "--output", "a.onnx"]) == 1
    assert cli.main(["verify", "run", "--pairs", "pairs.txt"]) == 1
    assert capfd.readouterr().err.count("pass --trunk my_trunk:linear") == 2
    assert "my_trunk" not in sys.modules

    # The code may have moved since.
    train("--init run --trunk tests.face.trunks.own_torch:linear --lr 0 --output tuned")
    before, after = (load_model(run, "any.where:linear").weights for run in ("run", "tuned"))
    np.testing.assert_equal(after, before)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("own_torch:absent", "has no attribute 'absent'"),
        ("absent:linear", "No module named 'tests.face.trunks.absent'"),
        ("own_torch.py:linear", "as in an import"),
        ("own_torch:forgets_to_return", "returned a NoneType"),
        ("own_torch:too_wide", "gives (2, 17) for 2 images, not embeddings of shape (2, 16)"),
        ("own_torch:for_large_images", "fails on images of 16 × 16"),
        ("own_torch:linear --framework gluon", "is for PyTorch, but framework is gluon"),
        ("own_gluon:eager", "cannot be hybridized"),
    ],
)
def test_a_trunk_that_cannot_work_is_refused_with_the_cause(refusal, flags, message):
    assert message in refusal(f"--trunk tests.face.trunks.{flags}")
    assert not Path("runs").exists()


def test_an_mxnet_model_is_fine_tuned_and_resumes_without_its_files(stop_and_resume):
    source = write_symbol(Path("published"))
    first = load_model(source)
    flags = f"--init {source} --gpus 2 --lr 0.01"
    summary = stop_and_resume(flags, again="", between=lambda: shutil.rmtree("published"))
    assert summary["framework"] == "gluon"
    tuned = load_model("run")
    assert (tuned.spec.embedding_size, tuned.spec.image_size) == (6, (16, 20))
    moved = {n for n, weight in tuned.weights.items() if (weight != first.weights[n]).any()}
    assert moved >= {"conv_weight", "act_gamma", "dense_weight", "fc1_moving_mean"}
    embed, _, _ = open_model(Path("run"))
    for file in ("a.onnx", "a-symbol.json"):
        assert cli.main(["export", "run", "--output", file]) == 0
        assert relative_error(open_model(Path(file))[0](PIXELS), embed(PIXELS)) < 1e-5
    assert [node["name"] for node in json.loads(Path(file).read_text())["nodes"]].count("fc1") == 1


def test_fine_tuning_builds_the_models_options_into_its_trunk(stop_and_resume):
    source = write_symbol(Path("published"))
    options = "--pixel-range 64 192 --channel-order bgr --embedding-output dense"
    stop_and_resume(f"--init {source} {options} --lr 0", again="")
    expected = open_model(source, ModelOptions(embedding_output="dense"))[0]
    scaled = PIXELS[:, ::-1] / 255 * 128 + 64
    assert relative_error(open_model(Path("run"))[0](PIXELS), expected(scaled)) < 1e-5
    assert "channel_order: bgr" in Path("run/config.yaml").read_text()


@SLOW
def test_a_vit_trains_with_adamw_resumes_and_exports(stop_and_resume):
    flags = "--image-size 18 27 --optimizer adamw --lr 0.001 --trunk vit_t"
    assert stop_and_resume(flags, again="--image-size 18 27")["framework"] == "torch"
    assert cli.main(["export", "run", "--output", "a.onnx"]) == 0
    pixels = np.random.default_rng(1).integers(0, 256, (5, 3, 18, 27), np.uint8)
    ours, exported = open_model(Path("run"))[0], open_model(Path("a.onnx"))[0]
    assert relative_error(exported(pixels), ours(pixels)) < 1e-4
