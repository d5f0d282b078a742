import re
from pathlib import Path

import torch

from mpsoftmax.lm.config import LMConfig
from tests.pages import python_blocks

PAGE = (Path(__file__).parents[2] / "docs" / "language-models.md").read_text("utf-8")


def test_the_commands_run_at_a_small_size(command, text):
    commands = re.findall(r"^mpsoftmax train-lm (.*)$", PAGE, re.MULTILINE)
    assert commands
    for flags in commands:
        summary = command(f"{flags} --cpu --data {text} --width 8 --steps 1")
        assert 1 < summary["test_perplexity"] < 2 * summary["words"]


def test_every_key_of_its_own_is_documented():
    first_column = " ".join(re.findall(r"^\| (.*?) \|", PAGE.split("## Keys")[1], re.MULTILINE))
    assert set(LMConfig.__annotations__) <= set(re.findall(r"`(\w+)`", first_column))


def test_the_examples_end_with_a_plain_model_that_has_the_trained_matrix():
    torch.manual_seed(0)
    _hugging_face, *training, way_back = python_blocks("language-models.md")
    exec("\n".join(training), names := {})
    trunk, layer, tokens = names["trunk"], names["layer"], names["tokens"]
    hidden, first = trunk(tokens), layer.weight.bfloat16()
    exec(way_back, names)
    assert torch.equal(names["logits"], hidden @ names["head"].weight.bfloat16().T)
    assert not torch.equal(layer.weight, first)
    assert torch.equal(trunk.state_dict()["0.weight"], layer.weight)
