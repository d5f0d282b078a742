"""The recipes of docs/gluon.md, and what the page says about it."""

from pathlib import Path

import numpy as np
import pytest

from tests.gluon.harness import joined, mx
from tests.pages import python_blocks
from tests.reference import assert_close

SET_UP, TWO_TRAINERS, MODEL_ZOO, ESTIMATOR = python_blocks("gluon.md", "Recipes for existing code")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(recipe):
    mx.random.seed(0)
    names = {}
    exec(SET_UP + recipe, names)
    return names


def test_a_stock_trainer_moves_the_trunk_as_ours_does(monkeypatch):
    # Lifts the GPU guard: on a CPU, MXNet's kvstore updates weights that it keeps in pinned memory.
    monkeypatch.undo()
    theirs = run(TWO_TRAINERS)
    ours = run(TWO_TRAINERS.replace("gluon.Trainer(", "ShardedTrainer("))
    assert type(theirs["trunk_trainer"]) is not type(ours["trunk_trainer"])
    for context in theirs["ctx"]:
        assert_close(*(n["trunk"].weight.data(context).asnumpy() for n in (theirs, ours)))
    assert joined(theirs["losses"]).max() < 1


def test_a_model_zoo_network_learns_and_takes_trained_weights():
    names = run(MODEL_ZOO)
    resnet, ctx = names["resnet"], names["ctx"]
    first_layer = resnet.features[0].weight
    assert np.abs(first_layer.grad(ctx[1]).asnumpy()).max() > 0
    resnet.output.initialize(ctx=ctx)
    resnet.save_parameters("trained.params")

    lines = MODEL_ZOO.splitlines()
    lines[1] = "resnet.load_parameters('trained.params', ctx)"
    tuned = run("\n".join(lines))["resnet"].features[0].weight
    before, after = (weight.data(ctx[1]).asnumpy() for weight in (first_layer, tuned))
    assert 0 < np.linalg.norm(after - before) < 0.5 * np.linalg.norm(before)


def test_an_estimator_learns_and_resumes():
    trained = run(ESTIMATOR)
    accuracy, _ = trained["estimator"].val_metrics
    assert accuracy.get()[1] == 1
    assert len(list(Path("checkpoints").glob("*.states"))) == 5, "the older ones are deleted"

    longer = ESTIMATOR.replace("epochs=10", "epochs=12")
    resumed = run(longer.replace('"checkpoints")', '"checkpoints", resume_from_checkpoint=True)'))
    assert resumed["checkpoints"].trained_epoch == 9
    straight = run(longer.replace('"checkpoints"', '"others"'))
    assert_close(*(names["net"].head.get_weight() for names in (resumed, straight)))
