import pytest

from mpsoftmax.face.verification.pairs import read_pairs


def four_fields(row):
    return row if len(row) == 4 else (row[0], row[1], row[0], row[2])


def as_paths(row):
    name, i, other, j = four_fields(row)
    return f"{name}/{name}_000{i}.jpg", f"{other}/{other}_000{j}.jpg"


def lfw(rows, mark, pad=""):
    return "\n".join(mark.join(map(str, row)) + pad * (4 - len(row)) for row in rows)


def paths(rows, mark, same="1", different="0"):
    return "\n".join(mark.join([*as_paths(r), same if len(r) == 3 else different]) for r in rows)


def table(rows, heading, row):
    lines = [
        row.format(
            *as_paths(r),
            *(path.removesuffix(".jpg") for path in as_paths(r)),
            same=int(len(r) == 3),
            index=index,
            fold=index // 6,
            mark=(index + 1) * (len(r) == 3),
        )
        for index, r in enumerate(rows)
    ]
    return "\n".join([heading, *lines])


def with_files(rows, mark, folder=""):
    def cells(name, number):
        return [name, f"{folder.format(name)}{name}_000{number}.jpg"]

    return "\n".join(
        mark.join(cells(*r[:2]) + (cells(*r[2:]) if len(r) == 4 else cells(r[0], r[2])[1:]))
        for r in rows
    )


def indexed(text):
    return "\n".join(f"{index},{line}" for index, line in enumerate(text.splitlines()))


FORMS = {
    "unheaded notes": lambda rows: table(rows, "a,b,same", "{0},{1},{same},checked"),
    "label first": lambda rows: table(rows, "", "{same} {0} {1}"),
    "index": lambda rows: table(rows, ",0,1,2", "{index},{0},{1},{same}"),
    "more numbers": lambda rows: table(rows, "", "{0},{1},{mark},{same},0.5"),
    "by heading": lambda rows: table(rows, "fold,img1,img2,is_same", "{fold},{0},{1},{same}"),
    "no suffix": lambda rows: table(rows, "", "{2} {3} {same}"),
    "no suffix, label first": lambda rows: table(rows, "", "{same} {2} {3}"),
    "two lines": lambda rows: table(rows, "", "{0} {same}\n{1} {same}"),
    "two lines, numbered": lambda rows: table(rows, "", "{0} {mark}\n{1} {mark}"),
    "lfw with an index": lambda rows: ",name,imagenum1,imagenum2\n" + indexed(lfw(rows, ",")),
    "lfw with files": lambda rows: "2 3\n" + with_files(rows, " "),
    "lfw with paths": lambda rows: with_files(rows, "\t", folder="{}/"),
    "lfw with files and an index": lambda rows: indexed(with_files(rows, ",")),
    "people and files": lambda rows: (
        "name1,img1,name2,img2\n" + with_files(map(four_fields, rows), ",")
    ),
    "label between": lambda rows: table(rows, "", "x {0} {same} {1}"),
    "folds": lambda rows: "2\t3\n" + lfw(rows, "\t"),
    "count": lambda rows: "6\n" + lfw(rows, "\t") + "\n\n",
    "spaces": lambda rows: lfw(rows, "   "),
    "csv": lambda rows: "name,imagenum1,imagenum2,\r\n" + lfw(rows, ",", pad=","),
    "spreadsheet": lambda rows: "\ufeffPairs of 2024;;;\n;;;\n2;3;;\n" + lfw(rows, ";", pad=";"),
    "pandas": lambda rows: lfw(rows, ",").replace(",3", ",3.0"),
    "four columns": lambda rows: lfw(map(four_fields, rows), ","),
    "paths": lambda rows: paths(rows, " "),
    "minus one": lambda rows: paths(rows, "\t", different="-1"),
    "paths csv": lambda rows: "a,b,same\n" + paths(rows, ",", "TRUE", "FALSE"),
    "notes": lambda rows: paths(rows, ",", "Yes,checked", "No,"),
    "windows": lambda rows: paths(rows, " ").replace("/", "\\").replace("\n", "\r\n"),
}


def assert_reads(pairs, rows, faces, suffix=".jpg"):
    expected = [[str((faces / name).with_suffix(suffix)) for name in as_paths(r)] for r in rows]
    assert [[pairs.images[index] for index in pair] for pair in pairs.indices] == expected
    assert pairs.same.tolist() == [True, False] * 6
    assert len(pairs.images) == 12


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pairs(tmp_path, faces, rows, form):
    (tmp_path / "list").write_bytes(FORMS[form](rows).encode())
    assert_reads(read_pairs(tmp_path / "list"), rows, faces)


def test_the_images_may_be_elsewhere_and_png(tmp_path, pair_file, faces, rows):
    moved = faces.rename(tmp_path / "moved")
    for image in list(moved.glob("*/*.jpg")):
        image.rename(image.with_suffix(".png"))
    assert_reads(read_pairs(pair_file, moved), rows, moved, ".png")
    with pytest.raises(ValueError, match=r"Ann_Lee_0001\.jpg.*--images"):
        read_pairs(pair_file, moved / "Ann_Lee")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda rows: "", "holds no pairs"),
        (lambda rows: lfw(rows[:9], "\t"), "has 9 pairs, but 10 folds"),
        (lambda rows: "2\t3\n" + lfw(rows[:11], "\t"), "11 pairs, but its count line announces 12"),
        (lambda rows: "Ann_Lee\t1\n" + lfw(rows, "\t"), "line 1: 'Ann_Lee 1' is not"),
        (lambda rows: lfw(rows, "\t") + "\nAnn_Lee", "line 13: 'Ann_Lee' is not"),
        (lambda rows: lfw(rows, "\t") + "\nAnn_Lee\t1\t9", r"line 13: .*0009\.jpg' does not exist"),
        (lambda rows: "Ann_Lee,n/a,2\n" + lfw(rows, ","), "line 1: 'Ann_Lee n/a 2' is not"),
        (lambda rows: with_files(rows, " ") + "\nBo_Ek a.jpg", "line 13: 'Bo_Ek a.jpg' is not"),
        (lambda rows: lfw(rows, " ") + f"\n{'x' * 2000} 1 2", "line 13: .* over the limit"),
        (lambda rows: paths(rows, " ", same="0 1"), r"line 1: .*jpg 0 1' is not"),
        (lambda rows: paths(rows, " ", same="2"), r"line 1: .*jpg 2' is not"),
        (lambda rows: table(rows, "", "{0} {1}"), "line 2: .* is not followed by a label"),
        (lambda rows: table(rows, "", "{fold} {0} {1} {same}"), "column 1 or 4 may be the label"),
        (lambda rows: table(rows, "fold,a,b", "{fold},{0},{1}"), "not followed by a label"),
        (lambda rows: table(rows, "part,a,b,same", "{fold},{0},{1},"), "1 or 0 in column 4"),
        (lambda rows: indexed(lfw(rows, ",")) + "\nTotal,12", "line 13: "),
        (lambda rows: table(rows, "a,b,different", "{0},{1},{same}"), "1 must mean one person"),
        (lambda rows: table(rows, "", "{0} {same}"), "line 2: .* the pair's other image"),
        (lambda rows: table(rows, "", "{0} {index}\n{1} {index}"), "seem to number people"),
    ],
)
def test_a_bad_list_is_named_with_its_line(tmp_path, faces, rows, make, message):
    (tmp_path / "list").write_bytes(make(rows).encode())
    with pytest.raises(ValueError, match=message):
        read_pairs(tmp_path / "list")


def test_images_named_by_number_are_not_taken_for_lfw(tmp_path):
    for number in range(13):
        (tmp_path / f"{number}.jpg").touch()
    (tmp_path / "list").write_text("".join(f"{n} {n + 1} {n % 2}\n" for n in range(12)))
    pairs = read_pairs(tmp_path / "list")
    assert pairs.images == [str(tmp_path / f"{number}.jpg") for number in range(13)]
    assert pairs.indices.tolist() == [[n, n + 1] for n in range(12)]
    assert pairs.same.tolist() == [False, True] * 6


def test_only_a_list_sorted_by_kind_has_a_note(tmp_path, faces, rows):
    (tmp_path / "list").write_bytes(lfw(rows * 2, " ").encode())
    assert read_pairs(tmp_path / "list").notes == ()
    (tmp_path / "list").write_bytes(lfw(sorted(rows * 2, key=len), " ").encode())
    assert "only one kind of pair" in read_pairs(tmp_path / "list").notes[0]


@pytest.mark.parametrize("mark", ["", "#"])
def test_people_named_by_number_are_neither_an_index_nor_comments(tmp_path, mark):
    people = [f"{mark}{number}" for number in range(13)]
    for person in people:
        (tmp_path / person).mkdir()
        for name in ("a.jpg", "b.jpg"):
            (tmp_path / person / name).touch()
    lines = [f"{people[n]} a.jpg {people[n + 1] * (n % 2)} b.jpg" for n in range(12)]
    (tmp_path / "list").write_text("\n".join(lines))
    pairs = read_pairs(tmp_path / "list")
    assert pairs.same.tolist() == [True, False] * 6
    last = [pairs.images[index] for index in pairs.indices[-1]]
    assert last == [str(tmp_path / people[11] / "a.jpg"), str(tmp_path / people[12] / "b.jpg")]
