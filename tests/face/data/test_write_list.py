"""A list that we write reads back with the same people and the same files."""

import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mpsoftmax.cli import main
from mpsoftmax.face.data import open_dataset
from mpsoftmax.face.data.escapes import as_text, escape_name, unescape_name
from mpsoftmax.face.data.formats import people_of
from mpsoftmax.face.data.write_list import write_list


def make_folders(root, names):
    for shade, name in enumerate(names):
        (root / name).mkdir(parents=True)
        for number in range(2):
            Image.new("RGB", (8, 8), (shade, number, 0)).save(root / name / f"{number}.png")
    return root


def contents(dataset):
    people = people_of(dataset)
    return {(people[y], bytes(dataset.images.read(row))) for row, y in enumerate(dataset.labels)}


def listed(dataset, file):
    write_list(file, dataset.images, dataset.labels, people_of(dataset))
    return open_dataset(file)


@pytest.mark.parametrize(
    ("folder", "names"),
    [
        ("faces", ["001", "002", "010"]),
        ("faces", ["7", "007", "1.5", "-1", "1,000", "20", "21", "Ann"]),
        ("faces", ["@ann", "=A1", " =2+2", "#REF!", "#1", "'t Hart", "'7", "5%", "-5%41"]),
        ("faces", ["Ann ", " Bo", "C\ny", "D\ti", "E\\d", os.fsdecode(b"Jos\xe9"), "José"]),
        ("photos; 2024", ["Ann", 'Bo, "Li"']),
    ],
)
def test_folders(folder, names, tmp_path):
    dataset = open_dataset(make_folders(tmp_path / folder, names))
    assert contents(listed(dataset, tmp_path / "list.csv")) == contents(dataset)
    assert len(contents(dataset)) == 2 * len(names)


@pytest.mark.parametrize("names", [[str(number) for number in range(12)], ["Ann", "Bo"]])
def test_a_packed_set_keeps_its_people_when_it_is_listed_or_packed_again(names, tmp_path):
    expected = contents(open_dataset(make_folders(tmp_path / "faces", names)))
    for source, target in (("faces", "packed"), ("packed", "again")):
        assert main(["pack", str(tmp_path / source), str(tmp_path / target), "--size", "8"]) == 0
    packed = open_dataset(tmp_path / "again")
    assert contents(packed) == contents(listed(packed, tmp_path / "list.csv")) == expected


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.text(st.sampled_from("'%=-#!017. \t\né\xa0aA\udce9"), min_size=1, max_size=6))
def test_any_name_reads_back_and_is_no_formula(name):
    label = escape_name(name)
    assert unescape_name(label) == name
    assert as_text(label) == label == label.strip() == label.encode().decode()


def test_a_users_own_apostrophe_stays(tmp_path):
    make_folders(tmp_path, ["a", "b"])
    Path(tmp_path, "list.csv").write_text("a/0.png,'t Hart\nb/0.png,'Abd\na/1.png,'t Hart\n")
    assert people_of(open_dataset(tmp_path / "list.csv")) == ["'Abd", "'t Hart"]
