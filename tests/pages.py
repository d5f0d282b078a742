"""Reads the pages under docs/."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def python_blocks(page):
    blocks = FENCED.findall((DOCS / page).read_text("utf-8"))
    return [code for language, code in blocks if language == "python"]
