"""The head's options, as the job passes them on and resumes with them."""

import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from mpsoftmax import cli
from mpsoftmax.core.checkpoint import Checkpoint
from mpsoftmax.face.training.recipe import FaceJob
from mpsoftmax.face.trunks.torch import Trunk
from tests.face.training import runs
from tests.face.training.test_learner import CLASSES, start


@pytest.mark.parametrize("framework", ["gluon", "torch"])
@pytest.mark.parametrize(
    "options", [{"sub_centers": 3, "interclass_threshold": 0.3}, {"label_smoothing": 0.2}], ids=str
)
def test_the_first_loss_is_a_dense_models(framework, options):
    learner, model, ((batch,), *_) = start(framework, **options)
    weight = torch.tensor(learner.head.get_weight()).double().reshape(CLASSES, -1, 8)
    assert weight.shape[1] == options.get("sub_centers", 1)
    embeddings = Trunk(model).double()(torch.tensor(batch.images).permute(0, 3, 1, 2).double())
    cosines = (F.normalize(weight, dim=2) @ F.normalize(embeddings).T).amax(1).T
    labels = torch.tensor(batch.labels)
    others = cosines * (cosines <= options.get("interclass_threshold", 1))
    logits = 64 * torch.where(F.one_hot(labels, CLASSES) == 1, cosines - 0.4, others)
    expected = F.cross_entropy(logits, labels, label_smoothing=options.get("label_smoothing", 0))
    assert learner.step([batch], 0)().loss == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("framework", ["gluon --gpus 2", "torch"])
def test_sub_centres_and_a_running_value_resume(tiny, train, refusal, monkeypatch, framework):
    flags = f"--framework {framework} --loss curricularface --sub-centers 2 --sample-rate 0.9"
    train(f"{flags} --output whole")
    with monkeypatch.context() as patch:
        patch.setattr(FaceJob, "learning_rate", runs.signalling(signal.SIGTERM, 2))
        assert cli.main([*tiny, *flags.split(), "--output", "run"]) == 128 + signal.SIGTERM
    assert "its sub_centers is 2, and this run's is 3" in refusal("--resume run --sub-centers 3")
    train("--resume run")
    runs.assert_same_run("run", "whole")


def test_bfloat16_class_weights_pick_pytorch_and_resume(tiny, train, monkeypatch):
    flags = "--weight-dtype bfloat16 --sample-rate 0.9"
    assert train(f"{flags} --output whole")["framework"] == "torch"
    with monkeypatch.context() as patch:
        patch.setattr(FaceJob, "learning_rate", runs.signalling(signal.SIGTERM, 2))
        assert cli.main([*tiny, *flags.split(), "--output", "run"]) == 128 + signal.SIGTERM
    train("--resume run")
    runs.assert_same_run("run", "whole")
    for steps, dtype in ((5, "float32"), (6, "bfloat16")):
        train(f"--resume run --steps {steps} --schedule step --weight-dtype {dtype}")
        weight = torch.tensor(Checkpoint(Path("run/last/head"), "head").whole("weight"))
        assert torch.equal(weight, weight.bfloat16().float()) == (dtype == "bfloat16")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--framework gluon", "framework is gluon"),
        ("--trunk tests.face.trunks.own_gluon:network", "own_gluon:network is for MXNet"),
    ],
)
def test_gluon_refuses_bfloat16_class_weights(refusal, flags, reason):
    line = refusal(f"--weight-dtype bfloat16 {flags}")
    assert "weight_dtype bfloat16 is for PyTorch" in line and reason in line


@pytest.mark.parametrize("framework", ["gluon --gpus 2", "torch"])
def test_draws_keep_the_loss_and_a_resumed_run_can_end_without_them(train, framework):
    flags = f"--framework {framework} --schedule step"
    train(f"{flags} --steps 2 --output exact")
    train(f"{flags} --steps 2 --gradient-samples 1 --output drawn")
    exact, drawn = (runs.losses(run) for run in ("exact", "drawn"))
    assert drawn[0] == pytest.approx(exact[0], rel=1e-5) and drawn[1] != exact[1]
    train("--resume drawn --steps 3 --gradient-samples none")
    assert "gradient_samples: null" in Path("drawn/config.yaml").read_text()
