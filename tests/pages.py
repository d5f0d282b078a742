"""Reads the pages under docs/."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def python_blocks(page, section=None):
    """The page's Python, or only that under one of its second-level headings."""
    text = (DOCS / page).read_text("utf-8")
    if section:
        text = text.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return [code for language, code in FENCED.findall(text) if language == "python"]
