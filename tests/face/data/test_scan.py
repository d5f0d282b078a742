import pytest

from mpsoftmax.face.data import formats, open_dataset, scan
from tests.face.data.samples import (
    LABELS,
    PATHS,
    contents,
    encode,
    expected,
    face,
    flat_records,
    write_rec,
)


@pytest.fixture(autouse=True)
def cache_small_sets(monkeypatch):
    monkeypatch.setattr(scan, "CACHE_FROM", 6)


def write_list(folder, labels):
    rows = [f"1\t{path}\t{label}\n" for path, label in zip(PATHS, labels, strict=True)]
    (folder / "train.lst").write_text("".join(rows), encoding="utf-8")
    return folder / "train.lst"


def test_a_second_opening_does_not_scan(people, tmp_path, monkeypatch):
    sources = [people, write_list(people, LABELS), write_rec(tmp_path, flat_records())]
    files = sorted(tmp_path.rglob("*"))
    first = [open_dataset(source) for source in sources]
    for scanner in ("scan_folders", "scan_list", "scan_records"):
        monkeypatch.setattr(formats, scanner, None)
    for source, scanned in zip(sources, first, strict=True):
        cached = open_dataset(source)
        assert contents(cached) == expected()
        assert cached.classes.tolist() == scanned.classes.tolist()
        assert (cached.format, cached.notes) == (scanned.format, scanned.notes)
    assert sorted(tmp_path.rglob("*")) == files


def test_changed_data_is_scanned_again(people, tmp_path):
    open_dataset(people)
    (people / "José/6.png").write_bytes(encode(face(6)))
    assert contents(open_dataset(people)) == expected([*LABELS, 2])

    open_dataset(write_list(people, LABELS))
    assert open_dataset(write_list(people, [10] * 6)).num_classes == 1

    index = write_rec(tmp_path, flat_records()).with_suffix(".idx")
    index.unlink()
    open_dataset(tmp_path)
    index.write_text("0\t4\n")
    with pytest.raises(ValueError, match="another file"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("name", ["labels.npy", "scan.json"])
@pytest.mark.parametrize("keep", [0, 20, -4])
def test_a_damaged_cache_is_rebuilt(people, cache, name, keep):
    open_dataset(people)
    (file,) = cache.rglob(name)
    whole = file.read_bytes()
    file.write_bytes(whole[:keep])
    assert contents(open_dataset(people)) == expected()
    assert file.read_bytes() == whole


def test_no_room_for_a_cache_only_warns(people, cache, caplog):
    (cache / "mpsoftmax").touch()
    assert contents(open_dataset(people)) == expected()
    assert "set XDG_CACHE_HOME" in caplog.text


def test_small_sets_leave_no_cache(people, cache):
    (people / PATHS[0]).unlink()
    open_dataset(people)
    assert not list(cache.iterdir())
