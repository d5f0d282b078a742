import json

import numpy as np
import pytest
from PIL import Image

from mpsoftmax.cli import main
from mpsoftmax.face.data import open_dataset, pack
from mpsoftmax.run.files import replacing_all
from tests import crashes
from tests.face.data.samples import (
    PATHS,
    contents,
    encode,
    expected,
    face,
    flat_records,
    insightface_records,
    mxnet,
    write_rec,
)


def run_pack(source, output, *options):
    return main(["pack", str(source), str(output), "--size", "8", *options])


@pytest.mark.parametrize(
    ("exact_keys", "records"),
    [(2**24, insightface_records()), (6, flat_records())],
    ids=["", "flat"],
)
def test_the_files_equal_those_of_mxnets_writer(people, tmp_path, monkeypatch, exact_keys, records):
    monkeypatch.setattr(pack, "FLOAT32_EXACT", exact_keys)
    assert run_pack(people, tmp_path / "ours", "--workers", "1") == 0
    write_rec(tmp_path / "theirs", records)
    for name in ("train.rec", "train.idx"):
        assert (tmp_path / "ours" / name).read_bytes() == (tmp_path / "theirs" / name).read_bytes()
    assert (tmp_path / "ours/property").read_text() == "3,8,8\n"


def test_mxnet_decodes_every_image_upright_at_one_size(tmp_path):
    mx, exif = mxnet(), Image.Exif()
    exif[0x0112] = 3
    ramp = np.arange(0, 240, 30, dtype=np.uint8)[:, None].repeat(8, axis=1)
    rgb = np.dstack([ramp] * 3)
    images = [
        encode(ramp),
        encode(ramp.astype(np.uint16) * 257),
        encode(np.dstack([rgb, ramp])),
        encode(rgb, "BMP"),
        encode(rgb.repeat(3, axis=1)),
        encode(rgb[::-1], exif=exif),
    ]
    source = write_rec(tmp_path, [(key, 0, image) for key, image in enumerate(images)])
    assert run_pack(source, tmp_path / "out/small.rec") == 0
    names = (str(tmp_path / f"out/small.{suffix}") for suffix in ("idx", "rec"))
    reader = mx.recordio.MXIndexedRecordIO(*names, "r")
    for key in range(1, 7):
        image = mx.image.imdecode(mx.recordio.unpack(reader.read_idx(key))[1])
        np.testing.assert_allclose(image.asnumpy().astype(int), rgb, atol=2)


def test_images_are_grouped_and_labels_renumbered(tmp_path):
    assert run_pack(write_rec(tmp_path, flat_records([9, 4, 9])), tmp_path / "out") == 0
    packed = open_dataset(tmp_path / "out")
    assert contents(packed) == [(y, face(n).tobytes()) for y, n in [(0, 1), (1, 0), (1, 2)]]
    assert json.loads((tmp_path / "out/labels.json").read_text())["classes"] == [4, 9]


def test_a_person_with_only_damaged_images_leaves_no_gap(people, tmp_path, capsys, caplog):
    (people / PATHS[2]).write_bytes(b"junk")
    assert run_pack(people, tmp_path / "out", "--json") == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["images"], summary["classes"], summary["damaged"]) == (5, 2, 1)
    assert PATHS[2] in caplog.text
    assert open_dataset(tmp_path / "out").classes.tolist() == [0, 1]
    assert json.loads((tmp_path / "out/labels.json").read_text())["classes"] == ["Ann", "José"]


def test_nothing_is_overwritten(tmp_path, capsys):
    source = write_rec(tmp_path, flat_records())
    assert run_pack(source, tmp_path) == 1
    assert "train.rec already exists" in capsys.readouterr().err
    assert contents(open_dataset(source)) == expected()


def test_a_failure_leaves_no_files(tmp_path, capsys):
    assert run_pack(write_rec(tmp_path, [(0, 0, b"junk")]), tmp_path / "out") == 1
    assert "all 1 images" in capsys.readouterr().err
    assert not list((tmp_path / "out").iterdir())


def test_a_killed_pack_is_whole_or_can_be_run_again(people, tmp_path):
    with crashes.snapshots(tmp_path / "out") as killed:
        assert run_pack(people, tmp_path / "out") == 0
    for folder in killed:
        if not (folder / "train.rec").exists():
            assert run_pack(people, folder) == 0
        assert crashes.contents(folder) == crashes.contents(tmp_path / "out")


def test_two_packs_do_not_write_into_one_folder(people, tmp_path, capsys):
    with replacing_all(tmp_path / "out", "train.rec", old=()):
        assert run_pack(people, tmp_path / "out") == 1
    assert "another process is writing" in capsys.readouterr().err
