"""Lists whose columns are not those of im2rec or InsightFace."""

import json

import pytest

from mpsoftmax.cli import main
from mpsoftmax.face.data import open_dataset, scan
from tests.face.data.samples import LABELS, PATHS, PEOPLE, contents, expected

NAMES = list(PEOPLE)


def write(folder, heading, row, name="list.csv"):
    rows = [
        row.format(
            index=index,
            label=label,
            name=NAMES[label],
            path=path,
            stem=path.removesuffix(".png"),
            split=("train", "test")[index % 2],
            camera=index % 2 + 2,
        )
        for index, (label, path) in enumerate(zip(LABELS, PATHS, strict=True))
    ]
    (folder / name).write_text("\n".join([heading, *rows]), encoding="utf-8")
    return folder / name


@pytest.mark.parametrize(
    ("heading", "row"),
    [
        ("", "{path} {label}"),
        ("", "{label} {path}"),
        ("", "{index} {label} {path}"),
        ("", "{path},{label},{index}"),
        ("", "{label}\t{index}\t{path}"),
        ("", "{label}\t{path}\t{index}"),
        ("", "{index},{index},{label},{path}"),
        ("", "{path},0.9{camera},{label}"),
        ("", "{name},{path},{label}"),
        ("", "{stem}\t{label}"),
        (",index,label,path", "{index},{index},{label},{path}"),
        (",camera,label,path", "{index},{camera},{label},{path}"),
        (",0,1", "{index},{path},{label}"),
        ("camera\tlabel\tpath", "{index}\t{camera}\t{label}\t{path}"),
        ("image_id class_id super_class_id path", "{index} {label} {camera} {path}"),
        ("# camera label path", "{camera} {label} {path}"),
        ("Faces\n\nSplit;File name;Person ID", "{split};{path};{label}"),
        ("camera,label,path\n(number),(number),(file)", "{camera},{label},{path}"),
        ("Nr;Klasse;Pfad", "{index};{label};{path}"),
        ("Person list 2024", "{index} {label} {path}"),
        ("image,split,landmark_id", "{stem},{split},{label}"),
        ("path,class_name,class_id", "{path},{name},{label}"),
    ],
)
def test_numbers_as_labels(people, heading, row):
    dataset = open_dataset(write(people, heading, row))
    assert contents(dataset) == expected()
    assert dataset.classes.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("heading", "row"),
    [
        ("", "{path}"),
        ("", "./{path}"),
        ("", "/mnt/faces/{path}"),
        ("path", "{path}"),
        ("", "{index}\t{path}"),
        ("path,split", "{path},{split}"),
        ("", "{name},{path}"),
        ("", '{path} "{name}"'),
        ("Image,Id", "{path},{name}"),
        ("image,species,individual_id", "{path},{split},{name}"),
    ],
)
def test_names_or_folders_as_labels(people, heading, row):
    dataset = open_dataset(write(people, heading, row))
    assert contents(dataset) == expected()
    assert dataset.classes.tolist() == NAMES


@pytest.mark.parametrize("name", ["train", "train.list", "labels.meta"])
def test_any_suffix(people, name):
    assert contents(open_dataset(write(people, "", "{path}\t{label}", name))) == expected()


def test_a_space_in_every_path_is_not_taken_for_a_label(people, tmp_path):
    people.rename(tmp_path / "my faces")
    dataset = open_dataset(write(tmp_path, "", "my faces/{path}"))
    assert (contents(dataset), dataset.classes.tolist()) == (expected(), NAMES)


def test_joined_lists_repeat_their_heading_or_index(people):
    for heading, row in [("path,label", "{path},{name}"), ("", "{index}\t{label}\t{path}")]:
        path = write(people, heading, row)
        path.write_bytes(b"\n".join([path.read_bytes()] * 2))
        assert open_dataset(path).labels.tolist() == LABELS * 2


def test_one_image_of_each_person(people):
    (people / "gallery").write_text("Ann/0.png 7\nJosé/3.png 5\n", encoding="utf-8")
    dataset = open_dataset(people / "gallery")
    assert dataset.classes[dataset.labels].tolist() == [7, 5]


@pytest.mark.parametrize(
    ("heading", "row", "message", "choice"),
    [
        ("", "{path},{camera},{label}", "labels may be in column 2 or 3", {"label_column": 3}),
        (
            "path,label,person",
            "{path},{camera},{label}",
            r"2 \(label\) or 3 \(person\).*--label-column",
            {"label_column": "Person"},
        ),
        (
            "depth,colour,label",
            "{index}.png,{path},{label}",
            "paths may be in column 1 .*--path-column",
            {"path_column": "colour"},
        ),
    ],
)
def test_unclear_columns_are_chosen_by_the_user(people, heading, row, message, choice):
    path = write(people, heading, row)
    with pytest.raises(ValueError, match=message):
        open_dataset(path)
    assert contents(open_dataset(path, **choice)) == expected()
    with pytest.raises(ValueError, match="4 does not name one of its columns: 1"):
        open_dataset(path, **dict.fromkeys(choice, "4"))


def test_the_choice_reaches_the_commands_and_the_cache(people, monkeypatch, capsys):
    monkeypatch.setattr(scan, "CACHE_FROM", 6)
    path = write(people, "path,split,label", "{path},{split},{label}")
    for options, classes, column in [
        ([], 3, "3 (label)"),
        (["--label-column", "2"], 2, "2 (split)"),
    ]:
        assert main(["inspect", str(path), "--json", "--quick", *options]) == 0
        report = json.loads(capsys.readouterr().out)
        assert report["classes"] == classes
        assert report["notes"] == [f"the labels are those of column {column}"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label,path\n1,\n2,", "line 2: .* has no path"),
        ("0.png\n1.png", "line 1 has no label and no folder"),
        ("Ann/0.png\nAnn/1.png", "every image is in the folder Ann"),
        ("a/x/0.png\na/y/1.png\nb/z/2.png", "any folder of a/x may name the person"),
        ("a.png,Ann\nb.png,Ann\nc.png,Bo\nd.png,", "line 4: expected path, label"),
        ("a.png,Ann\nb.png,Ann\nc.png,Bo\nd.png,#N/A", "line 4: expected path, label"),
        ("a.png Ann\nb.png Ann\nc.png Bo Li", "line 3: .*does a name need quotes"),
        ("a.png,1\nb.png,1\nc.png,2\nTotal,3", "line 4: expected path, label"),
        ("a.png,1\nb.png,2\nc.png,new", "line 3: .*'new' is not a number.*--label-column"),
    ],
)
def test_the_cause_is_named(tmp_path, text, message):
    (tmp_path / "list").write_text(text)
    with pytest.raises(ValueError, match=message):
        open_dataset(tmp_path / "list")


def test_labels_are_optional_where_nothing_is_trained(people):
    def labels(path):
        dataset = open_dataset(path, needs_labels=False)
        return dataset.classes[dataset.labels].tolist()

    assert labels(people / "Ann") == ["", ""]
    for text, found in [("0.png\n1.png", ["", ""]), ("path,label\n0.png,-1\n1.png,", ["-1", ""])]:
        (people / "Ann/list").write_text(text)
        assert labels(people / "Ann/list") == found
    (people / "Ann/0.png").rename(people / "0.png")
    assert labels(people)[:3] == ["", "Ann", "Bo Li"]
