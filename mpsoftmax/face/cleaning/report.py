"""Writes `report.html`: one file, with no script, that shows the findings as thumbnails."""

import base64
import io
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpsoftmax.face.cleaning import findings as kinds
from mpsoftmax.face.cleaning.findings import NO_ONE, Cleaned, Finding
from mpsoftmax.face.data.dataset import Dataset
from mpsoftmax.face.data.decode import DamagedImage, load_image

_SIDE, _EXAMPLES = 80, 2

TITLES = {
    kinds.WRONG: ("Wrong labels", "Moved to their person if that is clear, and else left out."),
    kinds.MERGED: ("One person under two labels", "Merged under the label with more images."),
    kinds.ALIKE: ("Perhaps one person", "Not changed: twins and lookalikes end up here too."),
    kinds.DUPLICATE: ("Duplicates", "The copy is left out."),
    kinds.TESTED: ("People in the test set", "Left out, with all their images."),
    kinds.DAMAGED: ("Damaged images", "Left out."),
}
_HEAD = f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><title>mpsoftmax clean</title>
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body {{ font: 14px sans-serif; margin: 1.5em; overflow-wrap: anywhere }}
ol {{ display: flex; flex-wrap: wrap; gap: 10px; padding: 0; list-style: none }}
ol > li {{ border: 1px solid #bbb; border-radius: 6px; padding: 8px }}
ol div {{ display: flex; flex-wrap: wrap; gap: 12px; margin-top: 6px }}
figure {{ margin: 0; width: {_EXAMPLES * (_SIDE + 2)}px; font-size: 12px }}
img {{ width: {_SIDE}px; height: {_SIDE}px; margin-right: 2px; object-fit: contain }}
</style>
"""


class Named(NamedTuple):
    """A data set, what its people are called, and some images of each."""

    dataset: Dataset
    names: Sequence[str]
    examples: Sequence[np.ndarray]

    def person(self, person: int, role: str = "", besides: int = -1) -> str:
        images = [image for image in self.examples[person][: _EXAMPLES + 1] if image != besides]
        return self.figure(images[:_EXAMPLES], f"{role}{self.names[person]}")

    def image(self, image: int, role: str = "") -> str:
        return self.figure(
            [image], role + "/".join(self.dataset.images.name(image).split("/")[-2:])
        )

    def figure(self, images: Sequence[int], caption: str) -> str:
        thumbnails = "".join(map(self._thumbnail, images))
        return f"<figure>{thumbnails}<figcaption>{escape(caption)}</figcaption></figure>"

    def _thumbnail(self, index: int) -> str:
        try:
            image = load_image(self.dataset.images.read(index))
        except DamagedImage as error:
            return escape(str(error))
        image.thumbnail((_SIDE, _SIDE))
        image.save(encoded := io.BytesIO(), "JPEG", quality=80, comment=b"")
        source = f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
        name = escape(self.dataset.images.name(index))
        return f'<img src="{source}" alt="{name}" title="{name}">'


def write_report(
    file: Path, lines: Sequence[str], data: Named, test: Named | None, cleaned: Cleaned, most: int
) -> None:
    """`lines` sum the run up. At most `most` findings of each kind are shown."""

    def parts() -> Iterator[str]:
        yield f"{_HEAD}<h1>What cleaning found</h1>"
        yield from (f"<p>{escape(line)}</p>" for line in lines)
        found = {kind: some for kind, some in cleaned.findings.items() if some}
        yield "<ul>"
        for kind, some in found.items():
            yield f'<li><a href="#{kind}">{TITLES[kind][0]}</a>: {len(some):,}</li>'
        yield "</ul>"
        for kind, some in found.items():
            rest = f" findings.csv has {len(some) - most:,} more." if len(some) > most else ""
            yield '<h2 id="{}">{}</h2><p>{} The surest come first.{}</p><ol>'.format(
                kind, *TITLES[kind], rest
            )
            for one in some[:most]:
                verdict, *figures = _describe(kind, one, data, test)
                yield f"<li>{verdict}<div>{''.join(figures)}</div></li>"
            yield "</ol>"

    with open(file, "w", encoding="utf-8", errors="backslashreplace") as stream:
        stream.writelines(f"{part}\n" for part in parts())


def _describe(kind: str, one: Finding, data: Named, test: Named | None) -> list[str]:
    """A line, and then the figures."""
    person, cosine = data.dataset.labels[one.image], f"cosine {one.cosine:.2f}"
    if kind == kinds.WRONG:
        figures = [data.image(one.image), data.person(person, "labelled as ", besides=one.image)]
        if one.other == NO_ONE:
            return [f"Left out: {cosine} with its label", *figures]
        return [f"Moved: {cosine} with its label", *figures, data.person(one.other, "moved to ")]
    if kind == kinds.DUPLICATE:
        return [cosine, data.image(one.image, "left out: "), data.image(one.other, "kept: ")]
    if kind == kinds.DAMAGED:
        return ["", data.image(one.image)]
    if test and kind == kinds.TESTED:
        return [cosine, data.person(person), test.person(one.other, "in the test set: ")]
    return [cosine, data.person(person), data.person(one.other)]
