import pytest

from mpsoftmax.run import folder


def test_default_folders_are_numbered(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = [str(folder.create(None, "orl")) for _ in range(3)]
    assert made == ["runs/orl", "runs/orl-2", "runs/orl-3"]


def test_a_run_is_replaced_only_when_asked_and_other_files_stay(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    folder.clear(tmp_path, overwrite=False)
    (tmp_path / "best").mkdir()
    (tmp_path / "metrics.jsonl").write_text("{}")
    with pytest.raises(ValueError, match=r"already holds a run .*--overwrite"):
        folder.clear(tmp_path, overwrite=False)
    assert (tmp_path / "metrics.jsonl").read_text() == "{}"
    folder.clear(tmp_path, overwrite=True)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_a_file_is_no_output_folder(tmp_path):
    (tmp_path / "run").write_text("mine")
    with pytest.raises(ValueError, match="run is a file"):
        folder.check_free(str(tmp_path / "run"), overwrite=True)
