import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from mpsoftmax import cli
from mpsoftmax.face.data import open_dataset
from mpsoftmax.face.training.augment import augmenter
from mpsoftmax.face.trunks.store import load_model
from tests.face.training.runs import metric_lines


@pytest.mark.parametrize("packed", [False, True])
def test_held_out_people_are_validated_on_and_not_trained(train, capfd, packed):
    assert cli.main(["pack", "faces", "packed", "--size", "16"]) == 0
    capfd.readouterr()
    data = "--data packed" * packed
    summary = train(f"{data} --holdout 0.34 --best-by map --verify-every 1 --no-flip --output run")
    names = json.loads(Path("run/best/labels.json").read_text())
    trained, held = names.get("packed", names["classes"]), open_dataset("run/holdout.csv")
    assert (summary["classes"], summary["images"], len(held)) == (6, 18, 9)
    assert sorted([*trained, *held.classes]) == [f"p{person}" for person in range(9)]

    maps = {row["step"]: row["map/holdout"] for row in metric_lines("run") if "map/holdout" in row}
    assert maps[summary["best_step"]] == max(maps[step] for step in range(1, 5))
    assert next(iter(summary["scores_best"])) == "map/holdout" and not load_model("run").flip
    assert cli.main(["verify", "run", "--data", "run/holdout.csv", "--json"]) == 0
    scores = json.loads(capfd.readouterr().out)
    assert scores["map"] == pytest.approx(summary["scores_best"]["map/holdout"])
    assert scores["accuracy"] == pytest.approx(summary["accuracy_best"])


def test_what_is_in_the_training_set_too_is_named(tiny, capfd):
    shutil.copytree("faces/p1", "val/p1", ignore=shutil.ignore_patterns("*"))
    shutil.move("faces/p1/0.png", "val/p1/a.png")
    shutil.move("faces/p8", "val/new")
    shutil.copy("faces/p2/1.png", "val/new/copy.png")
    assert cli.main([*tiny, "--validation", "val", "--output", "run"]) == 0
    people, files = (x for x in capfd.readouterr().err.splitlines() if "training set too" in x)
    assert people.endswith(": p1") and files.endswith(f": {Path.cwd()}/val/new/copy.png")
    assert cli.main(["verify", "run", "--data", "val"]) == 0
    assert people in capfd.readouterr().err


def test_resuming_notices_other_photos_of_the_same_people_but_not_a_copy(train):
    for folder in ("val", "copy", "other"):
        shutil.copytree("faces", folder, copy_function=shutil.copy)
    shutil.copy("faces/p1/0.png", "other/p1/1.png")
    train("--validation val --output run")
    assert cli.main(["train", "--resume", "run", "--steps", "5", "--validation", "copy"]) == 0
    assert not list(Path("run").glob("best-until-*"))
    assert cli.main(["train", "--resume", "run", "--steps", "6", "--validation", "other"]) == 0
    assert len(list(Path("run").glob("best-until-*"))) == 1


def test_a_run_with_nothing_to_validate_on_says_so(tiny, capfd):
    assert cli.main([*tiny, "--steps", "1"]) == 0
    assert "--holdout 0.1" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--holdout 8", "must be from 2 to 7"),
        ("--holdout 0.1", "is 1 of the 9 people"),
        ("--holdout 2.5", "whole number"),
        ("--best-by rank1 --pairs pairs.txt", "needs labelled images"),
    ],
)
def test_refusals(refusal, flags, message):
    assert message in refusal(flags)


def test_without_flip_no_image_is_mirrored():
    image = np.broadcast_to(np.linspace(0, 200, 16).astype(np.uint8)[:, None], (16, 16, 3))
    generator, jitter = np.random.default_rng(0), augmenter("jitter", flips=False)
    assert augmenter("flip", flips=False) is None
    assert all(x[8, 2, 0] < x[8, 13, 0] for x in (jitter(image, generator) for _ in range(20)))
