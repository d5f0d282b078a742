import pickle
import runpy
import sys
import types
from pathlib import Path

import pytest

from mpsoftmax.face.data import DamagedImage, open_dataset, recordio, records
from tests.face.data.samples import (
    contents,
    expected,
    flat_records,
    insightface_records,
    mxnet,
    write_rec,
)

MAGIC = recordio.MAGIC_BYTES


def layout(name):
    first, *rest = insightface_records()
    return {
        "header first": [first, *rest],
        "header last": [*rest, first],
        "shuffled": [*rest[::-2], first, *rest[-2::-2]],
        "flat": flat_records(),
        "label arrays": [(key, [label, 1], image) for key, label, image in flat_records()],
    }[name]


@pytest.mark.parametrize("side_files", [True, False])
@pytest.mark.parametrize(
    "name", ["header first", "header last", "shuffled", "flat", "label arrays"]
)
def test_layouts(tmp_path, name, side_files):
    index = write_rec(tmp_path, layout(name)).with_suffix(".idx")
    if side_files:
        index.write_bytes(b"\r\n".join(index.read_bytes().splitlines()[::-1]))
        (tmp_path / "property").write_text("3,8,8\n6\n")
    else:
        index.unlink()
    assert sorted(contents(open_dataset(tmp_path))) == sorted(expected())


def test_what_im2rec_writes(people, tmp_path, monkeypatch):
    tool = Path(mxnet().__file__).parent / "tools" / "im2rec.py"
    # The tool imports OpenCV, but does not call it with --pass-through.
    monkeypatch.setitem(sys.modules, "cv2", types.ModuleType("cv2"))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for options in (["--list", "--recursive"], ["--pass-through"]):
        monkeypatch.setattr(sys, "argv", ["im2rec", *options, str(tmp_path / "all"), str(people)])
        variables = runpy.run_path(str(tool), run_name="__main__")
    variables["record"].close()  # The tool leaves that to the interpreter's exit.
    for name in ("all.lst", "all.rec", "all.idx", "."):
        assert sorted(contents(open_dataset(tmp_path / name))) == sorted(expected())


@pytest.mark.parametrize("chunk", [40, 100, 1 << 20])
def test_magic_numbers_inside_records(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(records, "_CHUNK", chunk)
    images = [MAGIC, b"abcd" + MAGIC * 3 + b"e", b"a" + MAGIC, b"", b"abcdefg"]
    keys = [0, 1, 2, 3, recordio.MAGIC]
    written = list(zip(keys, range(5), images, strict=True))
    path = write_rec(tmp_path, written)
    dataset = open_dataset(path)
    assert [dataset.images.read(index) for index in range(5)] == images
    assert dataset.labels.tolist() == [0, 1, 2, 3, 4]
    assert b"".join(recordio.encode_record(*record) for record in written) == path.read_bytes()


def test_labels_come_from_the_images_not_the_identity_ranges(tmp_path):
    written = [*insightface_records()[:7], (7, [1, 2], b""), (8, [2, 6], b""), (9, [6, 6], b"")]
    assert contents(open_dataset(write_rec(tmp_path, written))) == expected()


def test_labels_with_gaps_are_renumbered(tmp_path):
    dataset = open_dataset(write_rec(tmp_path, flat_records([9, 9, 4, 2**25, 2**25, 2**25])))
    assert contents(dataset) == expected([1, 1, 0, 2, 2, 2])
    assert dataset.classes.tolist() == [4, 9, 2**25]
    assert "may have been merged" in dataset.notes[0]


@pytest.mark.parametrize("label", [-1, 0.5, float("nan"), float("inf")])
def test_a_bad_label_is_named(tmp_path, label):
    with pytest.raises(ValueError, match=rf"record 1 at byte \d+: the label {label} is not"):
        open_dataset(write_rec(tmp_path, flat_records([0, label])))


def test_a_cut_at_any_byte_is_found(tmp_path):
    path = write_rec(
        tmp_path, [(0, 0, b"abcd"), (1, 1, b"efgh" + MAGIC + b"ijkl"), (2, 1, b"mnop")]
    )
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"train\.rec is truncated"):
            open_dataset(path)


def test_the_header_reveals_a_cut_between_records(tmp_path):
    with pytest.raises(ValueError, match="truncated: its header counts 6 images, but it holds 4"):
        open_dataset(write_rec(tmp_path, insightface_records()[:5]))


def test_a_broken_frame_is_located(tmp_path):
    path = write_rec(tmp_path, flat_records())
    dataset, whole = open_dataset(path), path.read_bytes()
    second = whole.index(MAGIC, 4)
    path.write_bytes(whole[:second] + b"????" + whole[second + 4 :])
    with pytest.raises(ValueError, match=f"no record starts at byte {second}"):
        open_dataset(path)
    with pytest.raises(DamagedImage):
        dataset.images.read(1)
    assert dataset.images.name(1) == f"{path}, byte {second}"


def test_a_wrong_index_is_named(tmp_path):
    path = write_rec(tmp_path, flat_records())
    other = write_rec(tmp_path, insightface_records(), "other").with_suffix(".idx").read_text()
    index = path.with_suffix(".idx")
    for text, message in [
        (other, "belongs to another file: no record of train.rec starts at byte 40"),
        ("0\t0\n", "is incomplete or belongs to another file: it lists 1 of the 6"),
        ("", "is incomplete"),
        ("hello\n", "is not lines of key and offset"),
    ]:
        index.write_text(text)
        with pytest.raises(ValueError, match=f"train.idx {message}"):
            open_dataset(path)


@pytest.mark.parametrize(
    "content",
    [
        b"3,8,8",
        b"10,8,8\n6\n",
        b"\xef\xbb\xbf3, 8, 8\r\n",
        b"3;8;8",
        "3\t8\t8\r\n".encode("utf-16"),
    ],
)
def test_property_may_count_either_way(tmp_path, content):
    (tmp_path / "property").write_bytes(content)
    assert open_dataset(write_rec(tmp_path, flat_records([1, 4, 9]))).num_classes == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2,8,8", "says 2 classes, but the labels in train.rec make 3, from 0 to 2"),
        ("50,8,8", "says 50 classes"),
        ("", "must start with classes,height,width"),
        ("3", "must start with classes,height,width"),
    ],
)
def test_a_wrong_property_is_named(tmp_path, text, message):
    (tmp_path / "property").write_text(text)
    with pytest.raises(ValueError, match=f"property {message}"):
        open_dataset(write_rec(tmp_path, flat_records()))


def test_several_rec_files_in_a_folder(tmp_path):
    small, _ = (write_rec(tmp_path, flat_records([0]), name) for name in "ab")
    with pytest.raises(ValueError, match=r"both a\.rec and b\.rec"):
        open_dataset(tmp_path)
    write_rec(tmp_path, flat_records())
    (tmp_path / "property").write_text("3,8,8")
    assert (len(open_dataset(tmp_path)), len(open_dataset(small))) == (6, 1)


def test_a_copy_opens_the_file_again(tmp_path):
    dataset = open_dataset(write_rec(tmp_path, flat_records()))
    assert contents(dataset) == expected()
    pickled = pickle.dumps(dataset)
    del dataset
    assert contents(pickle.loads(pickled)) == expected()
