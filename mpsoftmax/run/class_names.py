"""`labels.json`, which says whose class weights a head's rows are."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path

from mpsoftmax.core.json_file import read_json

_VERSION = 1


@dataclass(frozen=True)
class ClassNames:
    classes: list[str | int]
    # `pack` numbers the people. This is what they were called before, if the data still says so.
    packed: list[str | int] | None = None

    @classmethod
    def read(cls, file: Path, rows: int | None = None) -> "ClassNames":
        try:
            content = read_json(file)
            version, classes = content["format_version"], content["classes"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"{file} is not JSON with a format_version and classes: {error}"
            ) from error
        if version != _VERSION:
            raise ValueError(
                f"{file} has format version {version!r}, which needs a newer mpsoftmax"
            )
        rows = rows or (len(classes) if isinstance(classes, list) and classes else 1)
        for names in (classes, content.get("packed", classes)):
            if not isinstance(names, list) or not rows == len(names) == len(set(map(str, names))):
                raise ValueError(
                    f"{file} does not list {rows:,} different names, one for each class"
                )
        return cls(classes, content.get("packed"))

    def save(self, file: Path) -> None:
        content: dict[str, object] = {"format_version": _VERSION, "classes": self.classes}
        content |= {"packed": self.packed} if self.packed else {}
        file.write_text(json.dumps(content) + "\n", "utf-8")

    @property
    def people(self) -> list[str]:
        """What the user calls them."""
        return list(map(str, self.packed or self.classes))

    def checksum(self) -> int:
        return zlib.crc32(json.dumps(list(map(str, self.classes))).encode())

    def to_compare_with(self, other: "ClassNames") -> list[str]:
        """The names from before packing, unless `other` knows its people only by number."""
        by_name = other.packed or isinstance(other.classes[0], str)
        return list(map(str, self.packed if self.packed and by_name else self.classes))

    def difference(self, data: "ClassNames") -> str | None:
        """Names a person who has another row in `data`, or none."""
        ours, theirs = self.to_compare_with(data), data.to_compare_with(self)
        if ours == theirs:
            return None
        if gone := set(ours) - set(theirs):
            return f"its person {min(gone)!r} is not in the data"
        if new := set(theirs) - set(ours):
            return f"the data's person {min(new)!r} is new to it"
        moved = next(one for one, other in zip(ours, theirs) if one != other)
        return f"its person {moved!r} has another place in the data"
