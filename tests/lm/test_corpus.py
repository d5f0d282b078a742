import gzip

import pytest

from mpsoftmax.lm.corpus import read_corpus

TEXT = "the café opens\nit closes at 9\n"
TOKENS = ["the", "café", "opens", "<eos>", "it", "closes", "at", "9", "<eos>"]
PLAIN = "train.txt valid.txt test.txt"


def write(folder, names):
    """Each file holds its own name."""
    for name in names.split():
        (folder / name).write_text(name)


def test_penn_treebank_has_its_published_sizes():
    corpus = read_corpus(None)
    assert [len(tokens) for tokens in corpus.values()] == [929_589, 73_760, 82_430]
    assert len(set(corpus["train"])) == 10_000


@pytest.mark.parametrize(
    ("names", "others", "data"),
    [
        (PLAIN, "README latest.txt ._train.txt train.txt~", ""),
        ("wiki.train.tokens wiki.valid.tokens wiki.test.tokens", "", ""),
        ("Train.TXT Dev.TXT Test.TXT", "", ""),
        ("ptb.train.txt ptb.valid.txt ptb.test.txt", "ptb.char.train.txt", "ptb"),
        ("ptb.train.txt ptb.valid.txt ptb.test.txt", "ptb.char.train.txt", "ptb."),
        ("test_train test_val test_test", "train.txt", "test_"),
    ],
)
def test_the_files_are_found_in_a_folder_or_by_prefix(tmp_path, names, others, data):
    write(tmp_path, f"{names} {others}")
    corpus = read_corpus(str(tmp_path / data))
    assert [corpus[split][0] for split in ("train", "valid", "test")] == names.split()


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.rstrip().encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r").encode("cp1252"),
        TEXT.encode("utf-16"),
        TEXT.replace("é", "e\u0301").encode(),
        TEXT.replace(" ", " \t\u00a0").replace("\n", " \n\n \n").encode(),
        b"".join(line.encode("utf-8-sig") for line in TEXT.splitlines(keepends=True)),
    ],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, saved):
    write(tmp_path, PLAIN)
    (tmp_path / "train.txt").write_bytes(saved)
    assert read_corpus(str(tmp_path))["train"] == TOKENS


@pytest.mark.parametrize(
    ("names", "data", "message"),
    [
        ("train.txt test.txt", "", "the valid split is missing: .* like valid.txt"),
        ("a.train.txt a.valid.txt", "a", "the test split is missing: .* like a.test.txt"),
        (f"{PLAIN} more.train.txt", "", "train split could be more.train.txt or train.txt"),
        ("train.txt valid-and-test.txt", "", "valid-and-test.txt fits two splits"),
        (PLAIN, "train.txt", "train.txt is one file"),
        (PLAIN, "nowhere/ptb", "nowhere/ptb is neither a folder nor"),
    ],
)
def test_missing_and_doubtful_files_are_named(tmp_path, names, data, message):
    write(tmp_path, names)
    with pytest.raises(ValueError, match=message):
        read_corpus(str(tmp_path / data))


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"", "the valid split is empty: .*valid.txt"),
        (b"\xef\xbb\xbf \r\n\r\n", "the valid split is empty: .*valid.txt"),
        (b"some words\0\0\0 in plain text\n", "valid.txt has zero bytes"),
        (gzip.compress(TEXT.encode(), mtime=0), "valid.txt (is not text|has zero bytes)"),
    ],
)
def test_a_split_without_text_is_named(tmp_path, saved, message):
    write(tmp_path, PLAIN)
    (tmp_path / "valid.txt").write_bytes(saved)
    with pytest.raises(ValueError, match=message):
        read_corpus(str(tmp_path))


@pytest.mark.parametrize("broken", [b"\xc3", b"\xe9", b"\x81", b"\xe2\x80"])
@pytest.mark.parametrize("text", ["déjà été très âgé à Noël\n", "привет мир\n", "你好 世界\n"])
def test_text_that_a_broken_character_would_garble_is_refused(tmp_path, broken, text):
    write(tmp_path, PLAIN)
    (tmp_path / "valid.txt").write_bytes(text.encode() * 9 + broken + b" and more\n")
    with pytest.raises(ValueError, match=r"valid.txt is not text .* broken characters"):
        read_corpus(str(tmp_path))


def test_windows_1252_that_is_utf8_by_chance_in_one_place_is_read(tmp_path):
    write(tmp_path, PLAIN)
    text = "„weiß“ " + "schön grün " * 9
    (tmp_path / "train.txt").write_text(text, "cp1252")
    assert read_corpus(str(tmp_path))["train"] == [*text.split(), "<eos>"]
