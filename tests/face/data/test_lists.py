import sys

import pytest

from mpsoftmax.face.data import open_dataset
from tests.face.data.samples import LABELS, PATHS, contents, expected


def write_list(folder, row, encoding="utf-8", heading=""):
    rows = [
        row.format(index=index, label=label, path=path, windows=path.replace("/", "\\"))
        for index, (label, path) in enumerate(zip(LABELS, PATHS, strict=True))
    ]
    path = folder / "train.lst"
    path.write_bytes((heading + "".join(rows)).encode(encoding))
    return path


IM2REC = "{index}\t{label:f}\t{path}\n"


@pytest.mark.parametrize(
    "row",
    [
        IM2REC,
        "{index}\t{label:f}\t0.500000\t-1.250000\t{path}\n",
        "1\t{path}\t{label}\n",
        "1\t{path}\t{label}\t1\t2\t30\t40" + "\t12.5" * 10 + "\n",
        "{index}\t{label:f}\t.\\{windows}\r\n",
        "1\tC:\\Users\\me\\faces\\{windows}\t{label}\r\n",
        "1\t\\\\server\\share\\{windows}\t{label}\r\n",
        "1\t/another/machine/{path}\t{label}\n",
        "{index}\t{label}\t{path}\r",
        " {index} \t {label} \t {path} \t\t\n\n\t\t\n",
        '"{index}","{label}","{path}"\r\n',
        ";{index};{label},00;{path};\r\n",
        '{index}  {label:.18e} "{path}"\n',
    ],
)
def test_rows_as_people_save_them(people, row):
    assert contents(open_dataset(write_list(people, row))) == expected()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("heading", ["", "My faces\r\n\r\nindex\tlabel\tpath\r\n", "# a.png\n"])
def test_encodings_and_headings(people, encoding, heading):
    assert contents(open_dataset(write_list(people, IM2REC, encoding, heading))) == expected()


def test_gaps_close_and_large_labels_stay_apart(people):
    dataset = open_dataset(write_list(people, "{index}\t900719925474099{label}.0\t{path}\n"))
    assert contents(dataset) == expected()
    assert dataset.classes.tolist() == [9007199254740990, 9007199254740991, 9007199254740992]
    assert "renumbered 0 to 2" in dataset.notes[0]


def test_finding_the_images(people, tmp_path):
    beside = write_list(tmp_path, IM2REC)
    assert contents(open_dataset(beside)) == expected()
    (tmp_path / "copy").symlink_to(people)
    with pytest.raises(ValueError, match=r"may be in .*copy or .*faces"):
        open_dataset(beside)
    assert contents(open_dataset(beside, images=people)) == expected()
    with pytest.raises(ValueError, match=r"such as Ann/0\.png, are not in .*--images"):
        open_dataset(beside, images=people / "Ann")
    absolute = write_list(people / "Ann", f"1\t{people}/{{path}}\t{{label}}\n")
    assert contents(open_dataset(absolute)) == expected()


def test_unaligned_and_repeated_images_are_noted(people):
    assert open_dataset(
        write_list(people, "0\t{path}\t{label}\n", heading="1\tAnn/0.png\t2\n")
    ).notes == (
        "images marked as not aligned, which are used whole: 6",
        "lines that repeat an earlier line's image: 1",
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("9\t1.5\tAnn/0.png", "'1.5' is not a whole number"),
        ("9\t-1\tAnn/0.png", "'-1' is not a whole number"),
        ("9\t1e999999999\tAnn/0.png", "'1e999999999' is not a whole number"),
        ("9\t1,000\tAnn/0.png", "'1,000' is ambiguous"),
        ("9\t1.23457E+11\tAnn/0.png", r"'1.23457E\+11' may have lost"),
        ("#REF!\tAnn/0.png\t1", "expected index, label, path"),
        ("9\t\tAnn/0.png", "expected index, label, path"),
        ("9\tAnn\tAnn/0.png", "expected index, label, path"),
        ("Ann/0.png\t1", "expected index, label, path"),
        ('9\t1\t"Ann/0.png\n9\t1\tAnn/1.png', "quotation mark"),
    ],
)
def test_a_bad_line_is_named(people, row, message):
    path = write_list(people, IM2REC)
    path.write_bytes(path.read_bytes() + row.encode())
    with pytest.raises(ValueError, match=rf"train\.lst, line [78]: .*{message}"):
        open_dataset(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no image is named"),
        (b"PK\x03\x04" + bytes(range(256)), "workbook"),
        (b"\x81\x8d\xff" * 9, "not text"),
    ],
    ids=["empty", "zip", "binary"],
)
def test_what_is_not_a_list_is_refused(tmp_path, content, message):
    (tmp_path / "train.lst").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        open_dataset(tmp_path / "train.lst")


def test_lfw_people_list(tmp_path):
    images = tmp_path / "images"
    (images / "Al").mkdir(parents=True)
    (images / "Al/Al_0001.jpg").touch()
    path = tmp_path / "people.txt"
    path.write_text("2\n1\nZoe\t2\n1\nAl\t1\n")
    dataset = open_dataset(path)
    assert dataset.classes[dataset.labels].tolist() == ["Zoe", "Zoe", "Al"]
    assert dataset.images.name(1) == str(images / "Zoe/Zoe_0002.jpg")
    assert dataset.notes == ()
    path.write_text("2\nZoe\tn/a\nAl\t1.0\n")
    assert open_dataset(path).notes == (
        "line 2 was skipped as a heading: 'Zoe, n/a'",
        "the list announces 2 people but names 1",
    )
    for line, message in [("Al\t1", "Al is listed twice"), ("Bo\t99999999999", "expected a name")]:
        path.write_text(f"2\nAl\t1\n{line}\n")
        with pytest.raises(ValueError, match=f"line 3: {message}"):
            open_dataset(path)


@pytest.mark.parametrize(
    "row",
    [
        '"{name}","{other}"',
        "{name},{path}",
        "{name}\t{path}",
        "{path} {name}",
        '"{path}";"{name}"',
        "{path}",
    ],
)
def test_a_name_may_start_with_the_mark_of_a_comment(tmp_path, row):
    names = ["#1fan"] * 60 + ["#7", "Ann", "Bo"]
    for name in {*names, "other"}:
        (tmp_path / "images" / name).mkdir(parents=True)
        (tmp_path / "images" / name / "0.png").touch()
    rows = [row.format(name=x, path=f"{x}/0.png", other="other/0.png") for x in names]
    comments = ["# " + rows[-1], "#" + rows[-1], "#remark", '"# a remark, in quotes"', "#"]
    (tmp_path / "list").write_text("\n".join([*rows, *comments]))
    dataset = open_dataset(tmp_path / "list")
    assert dataset.classes[dataset.labels].tolist() == names


def test_a_row_that_may_be_a_comment_is_settled_or_named(people):
    path = people / "list"
    path.write_text("0,Ann/0.png\n0,Ann/1.png\n1,Bo/2.png\n#2,Ann/1.png\n")
    dataset = open_dataset(path)
    assert dataset.classes.tolist() == [0, 1]
    assert dataset.notes == ("images in comments: 1, such as on line 4",)
    path.write_text("Ann,Ann/0.png\n#Bo,far/#Bo/1.png\n#Cy,Cy/1.png\n")
    assert open_dataset(path).classes.tolist() == ["#Bo", "Ann"]
    path.write_text("Ann,Ann/0.png\nBo,Ann/1.png\n#2,Ann/1.png\n")
    with pytest.raises(ValueError, match="line 3: '#2' may be a label or start a comment"):
        open_dataset(path)


@pytest.mark.parametrize(
    "text", ["Ann/0.png,a\nAnn/1.png,{}", "Ann/0.png 1\n/{}.png 2", "Al 1\n{} 2"]
)
def test_a_name_past_the_limit_is_refused(people, text):
    (people / "list").write_text(text.format("x" * 1025))
    with pytest.raises(
        ValueError, match=r"line 2: .{40,50} has 1,0\d\d characters, over the limit"
    ):
        open_dataset(people / "list")


def test_one_long_name_takes_no_room_from_the_others(people):
    names = ["x" * 1024, *(f"p{number}" for number in range(2000))]
    (people / "list").write_text("".join(f"Ann/0.png,{name}\n" for name in names))
    classes = open_dataset(people / "list").classes
    assert classes.tolist() == sorted(names)
    assert classes.nbytes < 100 * len(names)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="csv refuses zero bytes")
def test_zero_bytes_after_a_name_make_no_other_person(people):
    (people / "list.csv").write_text("path,label\nAnn/0.png,Ann\0\nAnn/1.png,Ann\n")
    assert open_dataset(people / "list.csv").classes.tolist() == ["Ann"]
