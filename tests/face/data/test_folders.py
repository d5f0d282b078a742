import json
import subprocess
import sys

import pytest

from mpsoftmax.face.data import open_dataset
from mpsoftmax.face.data.formats import class_names
from tests.face.data.samples import PEOPLE, contents, expected


def test_classes_are_the_sorted_folder_names(people, tmp_path):
    dataset = open_dataset(people)
    assert contents(dataset) == expected()
    assert dataset.notes == ()
    class_names(dataset).save(tmp_path / "map.json")
    stored = json.loads((tmp_path / "map.json").read_text())
    assert stored == {"format_version": 1, "classes": list(PEOPLE)}


def test_stray_files_are_skipped(people):
    litter = [".DS_Store", "Ann/._0.png", "__MACOSX/Ann/0.png", "Ann/@eaDir/0.png", ".git/a.png"]
    for name in [*litter, "Ann/Thumbs.db", "cover.jpg", "Al/notes.txt"]:
        (people / name).parent.mkdir(parents=True, exist_ok=True)
        (people / name).write_bytes(b"x")
    dataset = open_dataset(people)
    assert contents(dataset) == expected()
    assert dataset.notes == (
        "files skipped as not being a person's image: 3, such as cover.jpg",
        "folders skipped for holding no images: 1, such as Al",
    )


def test_subfolders_links_and_capitals(people, tmp_path):
    (people / "José/clip").mkdir()
    (people / "José/5.png").rename(people / "José/clip/5.PNG")
    (people / "Ann").rename(tmp_path / "elsewhere")
    (people / "Ann").symlink_to(tmp_path / "elsewhere")
    (people / "José/clip/loop").symlink_to(people)
    assert contents(open_dataset(people)) == expected()


def test_the_wrong_folder_is_named(people):
    with pytest.raises(ValueError, match=r"give .*faces instead"):
        open_dataset(people.parent)
    with pytest.raises(ValueError, match=r"Ann has no \.rec file and no folders of images"):
        open_dataset(people / "Ann")
    with pytest.raises(ValueError, match="nobody does not exist"):
        open_dataset(people / "nobody")
    with pytest.raises(ValueError, match=r"0\.png is not a folder"):
        open_dataset(people / "Ann/0.png")
    with pytest.raises(ValueError, match="--images goes with a list"):
        open_dataset(people, images=people)


def test_reading_loads_no_framework(people):
    program = (
        "import sys; from mpsoftmax.cli import main; assert main(['inspect', sys.argv[1]]) == 0;"
        "assert not {'mxnet', 'torch'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program, people], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
