import numpy as np
import pytest
from PIL import Image

PEOPLE = ["Ann_Lee", "Bo_Ek", "José_Díaz", "Di_Fu"]


@pytest.fixture
def rows():
    """Twelve pairs in LFW's form, the two kinds in turn."""
    pairs = []
    for index in range(6):
        name, other = PEOPLE[index % 4], PEOPLE[(index + 1) % 4]
        pairs += [(name, 1, 2 + index // 4), (name, 1 + index // 4, other, 3)]
    return pairs


@pytest.fixture
def faces(tmp_path):
    """A folder laid out like LFW: each person is a pattern, and each image adds noise."""
    generator = np.random.default_rng(0)
    for name in PEOPLE:
        (tmp_path / "images" / name).mkdir(parents=True)
        pattern = generator.integers(0, 200, (4, 4, 3)).repeat(6, 0).repeat(6, 1)
        for number in (1, 2, 3):
            pixels = (pattern + generator.integers(0, 30, pattern.shape)).astype(np.uint8)
            Image.fromarray(pixels).save(tmp_path / "images" / name / f"{name}_{number:04}.jpg")
    return tmp_path / "images"


@pytest.fixture
def pair_file(tmp_path, faces, rows):
    lines = ["2\t3", *("\t".join(map(str, row)) for row in rows)]
    (tmp_path / "pairs.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return tmp_path / "pairs.txt"
