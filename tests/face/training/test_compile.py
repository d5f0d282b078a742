"""`--compile`: with real CUDA graphs where there is a GPU, and with stand-ins on the CPU."""

import signal
from functools import partial

import numpy as np
import pytest
import torch

from mpsoftmax import cli
from mpsoftmax.check.compiled import step_errors
from mpsoftmax.face.data import Batch
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.training.learner import make_learner
from mpsoftmax.face.training.recipe import FaceJob
from mpsoftmax.face.trunks import vit
from mpsoftmax.face.trunks.model import random_model
from mpsoftmax.face.trunks.torch import build_trunk
from mpsoftmax.run import graphs
from mpsoftmax.run.compiled import CompiledTrunk
from mpsoftmax.run.devices import Devices
from tests import fake_graphs
from tests.conftest import HAS_CUDA
from tests.face.training import runs
from tests.reference import assert_close

CLASSES, SPOILED = 40, 2
DEVICES = Devices("torch", 1, HAS_CUDA)


@pytest.fixture
def stand_ins(monkeypatch):
    fake_graphs.install(monkeypatch.setattr)


@pytest.fixture
def replays(monkeypatch):
    """The graphs that were replayed, real if there is a GPU."""
    if not HAS_CUDA:
        fake_graphs.install(monkeypatch.setattr)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr("mpsoftmax.torch.step.graphs.LAUNCH_BOUND", 0)  # Only the trunk's.
    replayed, stock = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replayed.append(g) or stock(g))
    return replayed


@pytest.fixture(autouse=True)
def tiny_vit(monkeypatch):
    monkeypatch.setitem(vit.VITS, "vit_t", vit.Vit(width=32, depth=4, drop_path=0.5, masked=0.3))


def run_steps(rows=(8,) * 5, **options):
    """The outcomes, and how far the trunk's tensors and the head's weight have moved."""
    sizes = {"embedding_size": 16, "image_size": (27,), "steps": 5, "deterministic": True}
    config = FaceConfig(**sizes, loss="cosface", scale=8, clip_norm=1, **options)
    model, generator = random_model(config.trunk_spec(), seed=0), np.random.default_rng(0)
    learner, outcomes = make_learner(model, CLASSES, config, DEVICES), []
    first_head = learner.head.get_weight()
    for step, count in enumerate(rows):
        shape = (config.accumulate, count)
        images = generator.uniform(0, 255, (*shape, 27, 27, 3)).astype(np.float32)
        images[-1, -1] *= np.nan if step == SPOILED else 1
        batches = list(map(Batch, images, generator.integers(CLASSES, size=shape)))
        outcomes.append(learner.step(batches, 0.01 * (1 + step))())
    moved = [(new - model.weights[name]).ravel() for name, new in learner.model().weights.items()]
    is_statistic = ["running" in name for name in learner.model().weights]
    weights, statistics = (
        np.concatenate([part for part, flag in zip(moved, is_statistic) if flag == wanted])
        for wanted in (False, True)
    )
    return outcomes, weights, statistics, learner.head.get_weight() - first_head


@pytest.mark.parametrize(
    "options",
    [
        {"trunk": "small", "sample_rate": 0.5},
        {"trunk": "small", "accumulate": 3},
        {"trunk": "small", "rows": (8, 8, 8, 5, 8)},
        {"trunk": "vit_t", "accumulate": 2},
        {"trunk": "vit_t", "precision": "bfloat16"},
    ],
    ids=str,
)
def test_compiled_steps_equal_plain_ones(replays, options):
    # Compiled kernels round to 16 bits in other places. The stand-ins run the same operators.
    tolerance = 1e-6 if not HAS_CUDA else 0.2 if "precision" in options else 1e-3
    expected_outcomes, *expected = run_steps(**options)
    assert not replays
    outcomes, *found = run_steps(compile=True, **options)
    assert 3 <= len(set(replays)) <= graphs.BACKWARD_PARTS + 2
    assert [step for step, outcome in enumerate(outcomes) if outcome.skipped] == [SPOILED]
    assert outcomes.pop(SPOILED).skipped == expected_outcomes.pop(SPOILED).skipped
    found.append(np.array([outcome.loss for outcome in outcomes]))
    expected.append(np.array([outcome.loss for outcome in expected_outcomes]))
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, tolerance)


def test_the_check_passes_and_notices_an_overwritten_gradient(replays, monkeypatch):
    assert max(step_errors("native", DEVICES)) < 2e-5 and replays
    monkeypatch.setattr(graphs.TrunkGraphs, "_keep_earlier_gradients", lambda self: None)
    assert not step_errors("native", DEVICES)[1] < 0.01


def test_a_compiled_run_resumes_exactly(stand_ins, tiny, train, monkeypatch):
    flags = "--trunk vit_t --image-size 27 --sample-rate 0.8 --accumulate 2"
    train(f"{flags} --output plain")
    with monkeypatch.context() as patch:
        patch.setattr(FaceJob, "learning_rate", runs.signalling(signal.SIGTERM, 2))
        assert cli.main([*tiny, *flags.split(), "--output", "run"]) == 128 + signal.SIGTERM
    train(f"--resume run {flags} --compile")
    runs.assert_same_run("run", "plain")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_compiled_run_resumes_exactly_on_a_gpu(tiny, monkeypatch, precision):
    flags = f"--trunk vit_t --image-size 27 --precision {precision} --steps 24 --sample-rate 0.8"
    command = [word for word in tiny if word != "--cpu"] + flags.split()
    command += ["--gpus", "1", "--lr", "0.01", "--compile", "--deterministic", "--output"]
    assert cli.main([*command, "whole"]) == 0
    with monkeypatch.context() as patch:
        patch.setattr(FaceJob, "learning_rate", runs.signalling(signal.SIGTERM, 20))
        assert cli.main([*command, "run"]) == 128 + signal.SIGTERM
    assert cli.main([*command, "run", "--resume"]) == 0
    runs.assert_same_run("run", "whole")


def test_two_ranks_keep_their_collectives_outside_the_graphs(tiny):
    for flags in ("--output plain", "--output run --compile"):
        arguments = [*tiny, "--accumulate", "2", "--clip-norm", "1", *flags.split()]
        ranks = runs.start_ranks(arguments, 2, dict.fromkeys(range(2), fake_graphs.install))
        assert [rank.end()[0] for rank in ranks] == [0, 0], ranks[0].log.read_text()
    runs.assert_same_run("run", "plain")


def test_a_users_trunk_is_not_captured(stand_ins, tiny, capfd, monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", None)
    flags = "--compile --image-size 16 20 --trunk tests.face.trunks.own_torch:Network"
    assert cli.main([*tiny, *flags.split()]) == 0
    assert "compiled whole, without CUDA graphs" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "kinds"), [("vit_t", 2), pytest.param("iresnet34", 10, marks=pytest.mark.slow)]
)
def test_equal_blocks_are_compiled_once(name, kinds, monkeypatch):
    traced = []

    def backend(graph, inputs):
        traced.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    torch.compiler.reset()
    config = FaceConfig(trunk=name, embedding_size=16, image_size=(27,), steps=1)
    model, pixels = random_model(config.trunk_spec(), 0), torch.rand(2, 3, 27, 27) * 255
    results = []
    for trunk in (build_trunk(model), CompiledTrunk(build_trunk(model), deterministic=False)):
        torch.manual_seed(0)
        results.append(trunk(pixels))
    assert torch.equal(*results) and len(traced) == kinds
