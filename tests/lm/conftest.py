import json

import numpy as np
import pytest

from mpsoftmax import cli
from tests.plots import blank_plots  # noqa: F401

TINY = "--cpu --layers 2 --width 32 --batch-size 9 --bptt 6 --lr 20 --log-every 1"


@pytest.fixture
def text(tmp_path, monkeypatch):
    """Lines that count up from a random number: easy for an LSTM, and not for word counts."""
    generator = np.random.default_rng(0)
    (tmp_path / "text").mkdir()
    for split, lines in {"train": 83, "valid": 11, "test": 14}.items():
        starts = generator.integers(0, 20, lines)
        rows = [" ".join(f"w{(start + n) % 20}" for n in range(7)) for start in starts]
        (tmp_path / "text" / f"{split}.txt").write_text("\n".join(rows) + f" only-in-{split}\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "text"


@pytest.fixture
def tiny(text):
    """The flags of a small model, with 13 steps to an epoch."""
    return f"--data {text} {TINY}"


@pytest.fixture
def command(capfd):
    def command(flags):
        status = cli.main(["train-lm", "--json", *flags.split()])
        printed = capfd.readouterr()
        assert status == 0, printed.err
        return json.loads(printed.out)

    return command


@pytest.fixture
def refusal(capfd):
    def refusal(flags):
        assert cli.main(["train-lm", *flags.split()]) == 1
        printed = capfd.readouterr()
        assert printed.out == "" and "Traceback" not in printed.err
        return printed.err.splitlines()[-1]

    return refusal
