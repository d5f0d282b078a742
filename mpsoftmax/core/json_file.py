"""Reads a JSON file whose nesting is bounded, so that no later step can run out of stack."""

import json
from pathlib import Path
from typing import Any

MAX_NESTING = 64


def read_json(path: Path) -> Any:
    """Raises a ValueError that leaves naming the file to the caller."""
    too_deep = ValueError(f"its nesting is deeper than the limit of {MAX_NESTING} levels")
    try:
        content = json.loads(path.read_bytes())
    except RecursionError:
        raise too_deep from None
    level = [content] if isinstance(content, dict | list) else []
    for _ in range(MAX_NESTING):
        parents = (x.values() if isinstance(x, dict) else x for x in level)
        level = [x for parent in parents for x in parent if isinstance(x, dict | list)]
    if level:
        raise too_deep
    return content
