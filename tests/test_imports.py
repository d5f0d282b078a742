"""The package's imports form no circle, counting those in functions and under TYPE_CHECKING."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "mpsoftmax").rglob("*.py")
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


GRAPH = {name: set(imports_of(path)) & MODULES.keys() for name, path in MODULES.items()}


def test_there_is_no_circle():
    assert len(list(TopologicalSorter(GRAPH).static_order())) == len(MODULES) > 100


def test_the_core_and_the_engines_import_nothing_above_them():
    for name, imported in GRAPH.items():
        if name.startswith(("mpsoftmax.core", "mpsoftmax.engines")):
            allowed = ("mpsoftmax.core", ".".join(name.split(".")[:2]))
            assert all(other.startswith(allowed) for other in imported), name
