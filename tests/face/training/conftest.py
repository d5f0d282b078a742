import json

import numpy as np
import pytest
from PIL import Image

from mpsoftmax import cli
from tests.plots import blank_plots  # noqa: F401

PEOPLE, EACH = 9, 3
TINY = "--cpu --image-size 16 --embedding-size 16 --batch-size 12 --steps 4 --log-every 1 --json"


@pytest.fixture
def faces(tmp_path):
    """A folder per person, and pairs.txt beside it. Each person is a pattern with noise."""
    generator = np.random.default_rng(0)
    for person in range(PEOPLE):
        folder = tmp_path / "faces" / f"p{person}"
        folder.mkdir(parents=True)
        pattern = generator.uniform(0, 200, (16, 16, 3))
        for number in range(EACH):
            pixels = pattern + generator.uniform(0, 55, pattern.shape)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    pairs = [
        f"faces/p{person}/0.png faces/p{(person + other) % PEOPLE}/1.png {1 - other}\n"
        for person in range(PEOPLE)
        for other in (0, 1)
    ]
    (tmp_path / "pairs.txt").write_text("".join(pairs))
    return tmp_path / "faces"


@pytest.fixture
def tiny(faces, tmp_path, monkeypatch):
    """The arguments of a run of a few steps, from a working folder of its own."""
    monkeypatch.chdir(tmp_path)
    return ["train", "--data", str(faces), *TINY.split()]


@pytest.fixture
def train(tiny, capfd):
    def train(flags=""):
        status = cli.main([*tiny, *flags.split()])
        printed = capfd.readouterr()
        assert status == 0, printed.err
        return json.loads(printed.out)

    return train


@pytest.fixture
def refusal(tiny, capfd):
    def refusal(flags=""):
        assert cli.main([*tiny, *flags.split()]) == 1
        printed = capfd.readouterr()
        assert printed.out == "" and "Traceback" not in printed.err
        return printed.err.splitlines()[-1]

    return refusal
