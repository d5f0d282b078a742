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
    [(b"", "no image is named"), (b"PK\x03\x04", "workbook"), (b"\x81\x8d\xff" * 9, "not text")],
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
