"""Finds and reads the train, valid and test text. It needs neither framework."""

import re
import sys
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from mpsoftmax.run.text import text_encoding

UNKNOWN, END = "<unk>", "<eos>"
# Each split, and the words that stand for it in a file's name.
SPLITS = {"train": ("train",), "valid": ("valid", "validation", "val", "dev"), "test": ("test",)}

_name_words = re.compile(r"[a-z0-9]+").findall


def read_corpus(data: str | None) -> dict[str, list[str]]:
    """Each split's tokens, from a folder, a prefix of three files or else Penn Treebank."""
    if data is None:
        import treebank

        return {split: _tokens(treebank.penn[split].splitlines()) for split in SPLITS}
    return {split: _read(split, file) for split, file in _find_files(data).items()}


def _find_files(data: str) -> dict[str, Path]:
    path = Path(data).expanduser()
    folder, prefix = (path, "") if path.is_dir() else (path.parent, path.name)
    if path.is_file():
        raise ValueError(
            f"{path} is one file: give the folder of the train, valid and test files, "
            "or the start of their names"
        )
    names = {
        # After a prefix comes the split, so that `ptb` does not stand for ptb.char.train.txt.
        file: _name_words(file.name.removeprefix(prefix).lower())[: 1 if prefix else None]
        for file in (sorted(folder.iterdir()) if folder.is_dir() else [])
        if file.name.startswith(prefix) and file.is_file()
        if not file.name.startswith((".", "~$")) and not file.name.endswith("~")
    }
    if prefix and not names:
        raise ValueError(f"{path} is neither a folder nor the start of any file's name")
    files: dict[str, Path] = {}
    for split, spellings in SPLITS.items():
        found = [file for file, words in names.items() if set(words) & set(spellings)]
        if not found:
            example = f"{prefix.rstrip('.')}.{split}.txt".lstrip(".")
            raise ValueError(f"the {split} split is missing: {folder} has no file like {example}")
        if len(found) > 1:
            raise ValueError(
                f"the {split} split could be {' or '.join(file.name for file in found[:4])} in "
                f"{folder}: move the others away, or give the start of the right names"
            )
        if found[0] in files.values():
            raise ValueError(f"the name of {found[0]} fits two splits: each needs its own file")
        files[split] = found[0]
    return files


def _read(split: str, file: Path) -> list[str]:
    with open(file, encoding=text_encoding(file)) as lines:
        tokens = _tokens(lines)
    if not tokens:
        raise ValueError(f"the {split} split is empty: {file} has no words")
    if any("\0" in word for word in set(tokens)):
        raise ValueError(f"the {split} split is not plain text: {file} has zero bytes")
    return tokens


def _tokens(lines: Iterable[str]) -> list[str]:
    tokens: list[str] = []
    for line in lines:
        # Files joined with `cat` have byte-order marks in the middle too.
        if words := unicodedata.normalize("NFC", line).replace("\ufeff", "").split():
            tokens += map(sys.intern, words)  # A pointer for each token, not a string.
            tokens.append(END)
    return tokens
