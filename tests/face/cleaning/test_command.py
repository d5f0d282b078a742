import csv
import json
import os
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mpsoftmax.cli import main
from mpsoftmax.face.data import open_dataset
from tests.face.verification.graphs import write_graph

MARKUP = "<img src=x onerror=alert(1)>"
NAMES = [f"p{number}" for number in range(10)] + [MARKUP, "=A1"]


def save_face(path, person, number, likeness=0.0):
    """A symmetric pattern for the person, under noise. With `likeness`, it resembles person 0."""

    def pattern(*seed):
        half = np.random.default_rng(seed).normal(size=(16, 8, 3))
        return np.concatenate([half, half[:, ::-1]], axis=1)

    own = likeness * pattern(0) + (1 - likeness**2) ** 0.5 * pattern(person)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pixels = 128 + 30 * own + 24 * pattern(person, number + 1)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)


@pytest.fixture
def clean(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    write_graph("m.onnx", "y = Flatten(x)", "float[N, 3, 16, 16]")
    for person, name in enumerate(NAMES):
        for number in range(6):
            save_face(f"faces/{name}/{number}.png", person, number)
    for number in range(5):
        save_face(f"faces/twin/{number}.png", 50, number, likeness=0.8)
        save_face(f"faces/p1 again/{number}.png", 1, 10 + number)
    save_face("faces/p2/of_markup.png", 10, 20)
    save_face("faces/=A1/stranger.png", 60, 0)
    save_face("faces/alone/0.png", 61, 0)
    Image.open("faces/p3/0.png").save("faces/p3/copy.jpg", quality=100, subsampling=0)
    Path("faces/p4/broken.png").write_text("text")
    for name, person in (("guest", 5), ("other", 70)):
        for number in range(3):
            save_face(f"test/{name}/{number}.png", person, 30 + number)

    def clean(flags="", data="faces", status=0):
        command = f"clean m.onnx --data {data} --output out --json {flags}"
        assert main(command.split()) == status
        printed = capfd.readouterr()
        return printed.err if status else (json.loads(printed.out), printed.err)

    return clean


def findings():
    def short(cell):
        return cell.rpartition("faces/")[2]

    with open("out/findings.csv", encoding="utf-8", newline="") as file:
        heading, *rows = csv.reader(file)
    assert heading == ["kind", "path", "label", "other", "cosine"]
    by_person = ("merged", "maybe_same_person", "in_test_set")
    return {(k, label if k in by_person else short(p), short(o)) for k, p, label, o, _ in rows}


def sizes(path="out/clean.csv"):
    dataset = open_dataset(path)
    return dict(zip(dataset.classes.tolist(), np.bincount(dataset.labels).tolist()))


PLANTED = {
    ("wrong_label", "p2/of_markup.png", MARKUP),
    ("wrong_label", "=A1/stranger.png", ""),
    ("merged", "p1 again", "p1"),
    ("maybe_same_person", "twin", "p0"),
    ("duplicate", "p3/copy.jpg", "p3/0.png"),
    ("damaged", "p4/broken.png", ""),
}
CLEAN = dict.fromkeys(NAMES[:10], 6) | {"p1": 11, MARKUP: 7, "=A1": 6, "twin": 5, "alone": 1}


@pytest.mark.parametrize(
    "devices",
    [
        "--framework gluon --gpus 3",
        "--framework torch",
        pytest.param("--framework torch --gpus 3", marks=pytest.mark.slow),
    ],
)
def test_it_finds_what_was_planted_and_changes_no_image(clean, devices):
    before = {file: file.read_bytes() for file in Path("faces").rglob("*.*")}
    clean(f"--test-data test --cpu {devices}")
    assert findings() == PLANTED | {("in_test_set", "p5", "guest")}
    assert sizes() == {name: size for name, size in CLEAN.items() if name != "p5"}
    assert before == {file: file.read_bytes() for file in Path("faces").rglob("*.*")}


def test_of_two_images_that_disagree_the_one_that_is_no_one_elses_stays(clean):
    save_face("faces/alone/of_p6.png", 6, 20)
    clean()
    assert findings() == PLANTED | {("wrong_label", "alone/of_p6.png", "p6")}


def test_the_people_of_pairs_are_left_out(clean):
    lines = ["guest/0.png guest/1.png 1", "guest/2.png guest/1.png 1", "guest/0.png other/0.png 0"]
    Path("test/pairs.txt").write_text("\n".join(lines * 4))
    assert clean("--test-pairs test/pairs.txt")[0]["findings"]["in_test_set"] == 1
    assert "p5" not in sizes()


def test_the_report_is_one_file_that_keeps_names_as_text(clean):
    class Page(HTMLParser):
        sources, texts = [], []
        handle_data = texts.append

        def handle_starttag(self, tag, attributes):
            self.sources += [value for name, value in attributes if name == "src"]

    clean()
    Page().feed(Path("out/report.html").read_text("utf-8"))
    assert f"moved to {MARKUP}" in Page.texts
    assert len(Page.sources) == 18
    assert all(source.startswith("data:image/jpeg;base64,") for source in Page.sources)


def test_embeddings_are_kept_until_an_image_or_the_model_changes(clean):
    clean()
    summary, log = clean("--merge-above 0.6 --duplicate-above 2")
    assert "using the embeddings" in log and summary["thresholds"]["merge_above"] == 0.6
    assert (summary["findings"]["merged"], summary["findings"]["duplicate"]) == (2, 0)
    shutil.copy("faces/p7/0.png", "faces/p6/0.png")
    assert "using the embeddings" not in clean()[1]
    assert ("wrong_label", "p6/0.png", "p7") in findings()
    assert "using the embeddings" not in clean("--no-flip")[1]


def test_the_list_of_a_packed_set_names_its_records_and_people(clean, capfd):
    assert main(["pack", "faces", "packed", "--size", "16"]) == 0
    capfd.readouterr()
    clean(data="packed")
    assert sizes() == CLEAN
    images = open_dataset("out/clean.csv").images
    assert images.read(0) == Path(f"faces/{MARKUP}/0.png").read_bytes()


def test_folders_that_look_like_numbers_stay_apart(clean):
    for name, new in zip(NAMES, ["7", "007", "1.5", "-1", *map(str, range(20, 28))]):
        Path("faces", name).rename(f"faces/{new}")
    clean()
    assert sorted(sizes().values()) == sorted(CLEAN.values())


def test_embeddings_are_not_kept_for_files_that_changed_places(clean):
    files = [Path("faces/p5/same.bmp"), Path("faces/p6/same.bmp")]
    for person, file in zip((6, 5), files):
        save_face(file, person, 40)
        os.utime(file, (1e9, 1e9))
    clean()
    files[0].rename("aside")
    files[1].rename(files[0])
    Path("aside").rename(files[1])
    clean()
    assert findings() == PLANTED


@pytest.mark.parametrize("name", ["clean.json", "data_embeddings.npy", "data_embeddings.json"])
def test_a_users_file_is_not_taken_for_one_of_its_records(clean, name):
    Path("out").mkdir()
    Path("out", name).write_text('{"mine": 1}')
    assert f"{name} is not as clean wrote it" in clean(status=1)
    assert Path("out", name).read_text() == '{"mine": 1}'


@pytest.mark.parametrize("people", ["p0 p0", "p0 p1"])
def test_too_few_people_to_measure_on_need_every_threshold(clean, people):
    rows = [f"faces/{name}/{number}.png,{name}" for number, name in enumerate(people.split())]
    Path("few.csv").write_text("\n".join(["path,label", *rows]))
    error = clean(data="few.csv", status=1)
    assert "two people or more, of whom one has two images" in error
    flags = error.rpartition("give ")[2].strip().split(", ")
    clean(" ".join(f"{flag} {0 if 'below' in flag else 2}" for flag in flags), data="few.csv")
    assert sum(sizes().values()) == 2


def test_nothing_of_the_users_is_replaced(clean):
    clean()
    assert "this command's input" in clean(data="out/clean.csv", status=1)
    Path("out/clean.csv").write_text("edited")
    assert "--overwrite" in clean(status=1)
    assert Path("out/clean.csv").read_text() == "edited"
    assert "--wrong-below nan" in clean("--overwrite --wrong-below nan", status=1)
