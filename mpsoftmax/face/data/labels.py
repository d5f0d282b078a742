"""Turn a list's labels, which may be numbers or names, into classes."""

import posixpath
from array import array

import numpy as np

from mpsoftmax.face.data.dataset import name_array, renumber
from mpsoftmax.face.data.escapes import unescape_name
from mpsoftmax.face.data.text import is_number, whole_number


class Labels:
    """Each row's label. Millions of rows share far fewer labels, so each is judged once."""

    def __init__(self) -> None:
        self._codes: dict[str, int] = {}
        self._rows = array("i")
        self._first_lines = array("q")

    def add(self, label: str, line: int) -> None:
        code = self._codes.setdefault(label, len(self._codes))
        if code == len(self._first_lines):
            self._first_lines.append(line)
        self._rows.append(code)

    def as_names(self) -> tuple[np.ndarray, np.ndarray]:
        return self._renumber(name_array(map(unescape_name, self._codes)))

    def as_classes(self, layout: str, may_mix: bool) -> tuple[np.ndarray, np.ndarray]:
        """Each row's class, and each class's label. A name among numbers needs `may_mix`."""
        names = sum(not is_number(label) for label in self._codes)
        if names and (may_mix or 2 * names > len(self._codes)):
            return self.as_names()
        numbers = []
        for label, line in zip(self._codes, self._first_lines):
            if not is_number(label):
                raise ValueError(
                    f"line {line}: expected {layout}, but the label {label[:200]!r} is not a "
                    "number like the others; if they are all names, say so with --label-column"
                )
            try:
                numbers.append(whole_number(label))
            except ValueError as error:
                raise ValueError(f"line {line}: {error}") from None
        return self._renumber(np.array(numbers))

    def as_folders(self, needs_labels: bool) -> tuple[np.ndarray, np.ndarray]:
        """The same, where the labels are the images' folders, which may be nested."""
        folders = [posixpath.normpath(folder).split("/") for folder in self._codes]
        levels = [len(set(names)) for names in zip(*folders)]
        shared = next((level for level, count in enumerate(levels) if count > 1), len(levels) - 1)
        people = [folder[shared] for folder in folders]
        if "." in people:
            doubt = f"line {self._first_lines[people.index('.')]} has no label and no folder"
        elif len(set(people)) < len(set(map(tuple, folders))):
            nested = "/".join(max(folders, key=len)[shared:])
            doubt = f"there are no labels, and any folder of {nested} may name the person"
        elif len(folders) == 1:
            doubt = f"there are no labels, and every image is in the folder {people[0]}"
        else:
            return self._renumber(name_array(people))
        if needs_labels:
            raise ValueError(f"{doubt}; add a column of labels, or name it with --label-column")
        names = ["/".join(folder[shared:]) for folder in folders]
        return self._renumber(name_array("" if name == "." else name for name in names))

    def _renumber(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        of_code, classes = renumber(labels)
        return of_code[np.asarray(self._rows)], classes
