import csv
import json

import numpy as np
import pytest

from mpsoftmax.cli import main
from mpsoftmax.face.trunks.architectures import TrunkSpec
from mpsoftmax.face.trunks.model import Model
from mpsoftmax.face.trunks.store import save_model
from tests.face.data.conftest import cache, people  # noqa: F401
from tests.face.data.samples import LABELS, PATHS, encode, face, flat_records, write_rec
from tests.face.trunks import reference
from tests.face.trunks.samples import relative_error, trained_looking
from tests.face.verification.graphs import flat_embedding, write_flat_model
from tests.test_docs import python_of

pytestmark = pytest.mark.usefixtures("people")

NAMES = [path.partition("/")[0] for path in PATHS]


@pytest.fixture
def embed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_flat_model(tmp_path / "flat.onnx")

    def run(data, *options, model="flat.onnx", output="out"):
        return main(["embed", model, "--data", data, "--output", output, *options])

    return run


def units(vectors):
    return np.array(vectors) / np.linalg.norm(vectors, axis=1, keepdims=True)


def assert_wrote(numbers, labels, flip=True):
    """Returns the paths."""
    embeddings = np.load("out/embeddings.npy")
    assert embeddings.dtype == np.float32
    assert (
        relative_error(embeddings, units([flat_embedding(face(n), flip) for n in numbers])) < 1e-5
    )
    with open("out/index.csv", encoding="utf-8", newline="") as file:
        heading, *rows = csv.reader(file)
    assert heading == ["path", "label"]
    assert [label for _, label in rows] == list(map(str, labels))
    return [path for path, _ in rows]


@pytest.mark.parametrize("options", [["--batch-size", "4"], ["--workers", "1"], ["--no-flip"]])
def test_a_folder_per_person(embed, tmp_path, options):
    assert embed("faces", *options) == 0
    paths = assert_wrote(range(6), NAMES, flip="--no-flip" not in options)
    assert paths == [str(tmp_path / "faces" / path) for path in PATHS]


def test_the_other_formats(embed, tmp_path):
    assert embed("faces/José") == 0
    assert_wrote([3, 4, 5], [""] * 3)
    write_rec(tmp_path / "rec", flat_records([10 * label for label in LABELS]))
    assert embed("rec", "--overwrite") == 0
    assert "train.rec, record 5" in assert_wrote(range(6), [0, 0, 10, 20, 20, 20])[5]
    (tmp_path / "list").write_text('Ann/1.png,=A1\nAnn/0.png,"Li, Bo"\n')
    assert embed("list", "--overwrite") == 0
    assert_wrote([1, 0], ["'=A1", "Li, Bo"])


def test_a_stored_model(embed, tmp_path):
    model = trained_looking(image_size=(8, 8))
    save_model(model, tmp_path / "run/best")
    assert embed("faces", model="run") == 0
    pixels = np.stack([face(n) for n in range(6)]).transpose(0, 3, 1, 2)
    sums = reference.embed(model, pixels) + reference.embed(model, pixels[..., ::-1].copy())
    assert relative_error(np.load("out/embeddings.npy"), units(sums)) < 1e-4


def test_a_users_trunk_is_imported_only_when_named(embed, tmp_path, monkeypatch, capsys):
    network = "nn.Sequential(nn.Flatten(), nn.Linear(192, width))"
    code = f"from torch import nn\ndef build(width): return {network}"
    (tmp_path / "one_layer.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    weight = np.random.default_rng(0).normal(size=(4, 192)).astype(np.float32)
    weights = {"1.weight": weight, "1.bias": np.zeros(4, np.float32)}
    save_model(Model(TrunkSpec("one_layer:build", 4, (8, 8)), weights), tmp_path / "run")
    assert embed("faces", model="run") == 1
    assert "pass --trunk one_layer:build" in capsys.readouterr().err
    assert embed("faces", "--trunk", "one_layer:build") == 1
    assert "--trunk goes with" in capsys.readouterr().err
    assert embed("faces", "--trunk", "one_layer:build", "--no-flip", model="run") == 0
    vectors = [weight @ (face(n).transpose(2, 0, 1).ravel() / 127.5 - 1) for n in range(6)]
    assert relative_error(np.load("out/embeddings.npy"), units(vectors)) < 1e-5


def test_a_damaged_image_is_left_out_of_both_files(embed, tmp_path, capsys):
    (tmp_path / "faces" / PATHS[1]).write_text("junk")
    assert embed("faces", "--json", "--batch-size", "2") == 0
    output, error = capsys.readouterr()
    assert json.loads(output) == {"path": "out", "images": 5, "width": 96, "damaged": 1}
    assert "1.png: not an image" in error
    assert_wrote([0, 2, 3, 4, 5], NAMES[1:])


def test_earlier_results_are_kept(embed, tmp_path, capsys):
    assert embed("faces") == 0
    assert embed("faces/Ann") == 1
    assert "--overwrite" in capsys.readouterr().err
    (tmp_path / "faces" / PATHS[2]).write_text("junk")
    assert embed("faces/Bo Li", "--overwrite") == 1
    assert "all 1 images" in capsys.readouterr().err
    assert_wrote(range(6), NAMES)
    assert len(list((tmp_path / "out").iterdir())) == 2


def test_the_search_in_the_docs(embed, tmp_path, capsys):
    (tmp_path / "new").mkdir()
    (tmp_path / "new/who.png").write_bytes(encode(face(2) // 2 * 2))
    assert embed("faces", output="gallery") == embed("new", output="queries") == 0
    exec(python_of("verification.md"), {})
    assert capsys.readouterr().out.endswith("who.png Bo Li 1.00\n")


def test_no_label_reaches_a_spreadsheet_as_a_formula(embed, tmp_path):
    unsafe, safe = ["=5", " =2+2", "+1", "-2+3", "@a", "\ta", "\uff1d1"], ["-1", "a=b", " a"]
    for name in unsafe + safe:
        (tmp_path / "odd" / name).mkdir(parents=True)
        (tmp_path / "odd" / name / "0.png").write_bytes(encode(face(0)))
    assert embed("odd") == 0
    assert_wrote([0] * 10, ["'" * (name in unsafe) + name for name in sorted(unsafe + safe)])


def test_an_index_that_serves_as_the_list_is_not_replaced(embed, people, capsys):  # noqa: F811
    assert embed(str(people)) == 0
    assert embed("out/index.csv", "--overwrite") == 1
    assert "is this command's input" in capsys.readouterr().err
