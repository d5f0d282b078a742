import re
from pathlib import Path

from mpsoftmax.lm.config import LMConfig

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
