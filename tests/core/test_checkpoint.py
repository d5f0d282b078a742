import json
import os

import numpy as np
import pytest

from mpsoftmax.core import checkpoint
from mpsoftmax.core.checkpoint import Checkpoint, Table

OLD, NEW = np.arange(24, dtype="float32").reshape(6, 4), np.ones((6, 4), "float32")


def save(folder, array):
    chunks = [(range(start, start + 2), array[start : start + 2]) for start in (0, 2, 4)]
    checkpoint.save(folder, "head", {"weight": Table(array.shape, chunks)}, {"seed": 3})


@pytest.fixture
def folder(tmp_path):
    save(tmp_path, OLD)
    return tmp_path


def test_reads_any_range_of_rows(folder):
    chunks = list(Checkpoint(folder, "head").read("weight", range(1, 4)))
    assert [rows for rows, _ in chunks] == [range(1, 2), range(2, 4)]
    np.testing.assert_array_equal(np.concatenate([array for _, array in chunks]), OLD[1:4])


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("syncs", range(6))
def test_an_interrupted_save_leaves_one_whole_checkpoint(syncs, error, folder, monkeypatch):
    (folder / "notes.safetensors").write_text("mine")
    remaining = iter(range(syncs))

    def sync(_):
        if next(remaining, None) is None:
            raise error

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(os, "fsync", sync)
        save(folder, NEW)
    np.testing.assert_array_equal(
        Checkpoint(folder, "head").whole("weight"), NEW if syncs == 5 else OLD
    )
    save(folder, NEW)
    assert len(list(folder.iterdir())) == 5
    assert (folder / "notes.safetensors").read_text() == "mine"


def flip_last_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(("harm", "message"), [(os.remove, "missing"), (flip_last_bit, "damaged")])
def test_a_harmed_file_is_named(harm, message, folder):
    file = sorted(folder.glob("*.safetensors"))[1]
    harm(file)
    with pytest.raises(ValueError, match=f"{file.name} is {message}"):
        Checkpoint(folder, "head").verify()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:50], "head.json is damaged"),
        (lambda text: "[]", "head.json is damaged"),
        (lambda text: text.replace('"seed": 3', '"seed": 4'), "checksum"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "version 2"),
    ],
)
def test_a_harmed_manifest_is_named(edit, message, folder):
    manifest = folder / "head.json"
    manifest.write_text(edit(manifest.read_text()))
    with pytest.raises(ValueError, match=message):
        Checkpoint(folder, "head")


@pytest.mark.parametrize(
    ("change", "message"), [({"file": "../x"}, "not a file of"), ({"rows": {}}, "do not cover")]
)
def test_a_manifest_must_make_sense_whatever_its_checksum(change, message, folder):
    manifest = json.loads((folder / "head.json").read_text())
    manifest["files"][0].update(change)
    (folder / "head.json").write_text(
        json.dumps({**manifest, "crc32": checkpoint._checksum(manifest)})
    )
    with pytest.raises(ValueError, match=message):
        Checkpoint(folder, "head")


def test_a_reformatted_manifest_still_loads(folder):
    manifest = folder / "head.json"
    text = json.dumps(json.loads(manifest.read_text()), indent=4, sort_keys=True)
    manifest.write_text(text, encoding="utf-8-sig", newline="\r\n")
    np.testing.assert_array_equal(Checkpoint(folder, "head").whole("weight"), OLD)
