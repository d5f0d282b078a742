import numpy as np
import pytest

from tests.face.data.samples import PEOPLE, encode, face


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder


@pytest.fixture
def people(tmp_path):
    """A folder per person; the n-th file in sorted order holds `face(n)`."""
    root = tmp_path / "faces"
    for number, name in enumerate(np.repeat(list(PEOPLE), list(PEOPLE.values()))):
        (root / name).mkdir(parents=True, exist_ok=True)
        (root / name / f"{number}.png").write_bytes(encode(face(number)))
    return root
