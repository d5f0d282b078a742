import json
import os

from mpsoftmax.cli import main
from tests.face.data.samples import PATHS, encode, face, flat_records, write_rec


def inspect(capsys, *arguments):
    status = main(["inspect", *map(str, arguments)])
    return status, *capsys.readouterr()


def test_the_report(people, capsys):
    (people / PATHS[0]).write_bytes(b"junk")
    (people / PATHS[1]).write_bytes(encode(face(1, 9, 7)))
    status, out, _ = inspect(capsys, people, "--json", "--workers", 1)
    assert status == 0
    assert json.loads(out) == {
        "format": "folders",
        "images": 6,
        "classes": 3,
        "images_per_class": {"min": 1, "median": 2, "mean": 2, "max": 3},
        "classes_with_one_image": 1,
        "sizes": {"8x8": 4, "9x7": 1},
        "damaged": 1,
        "problems": [f"{people / PATHS[0]}: not an image in a known format"],
        "notes": [],
    }


def test_too_much_damage_fails_unless_nothing_is_decoded(people, capsys):
    for number in range(25):
        (people / "Ann" / os.fsdecode(b"\xe9%d.png" % number)).touch()
    status, out, err = inspect(capsys, people)
    assert status == 1
    assert "and 5 more; --json lists them all" in out
    assert "25 of the 31 images are damaged" in err
    status, out, _ = inspect(capsys, people, "--quick")
    assert status == 0
    assert ["images", "31"] in map(str.split, out.splitlines())
    assert "damaged" not in out


def test_data_that_cannot_be_opened(tmp_path, capsys):
    path = write_rec(tmp_path, flat_records())
    path.write_bytes(path.read_bytes()[:-20])
    status, out, err = inspect(capsys, path, "--json")
    (problem,) = json.loads(out)["problems"]
    assert "train.rec is truncated" in problem
    assert (status, err) == (1, f"mpsoftmax: error: {problem}\n")
