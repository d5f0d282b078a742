"""Fills a dataclass of settings from a YAML file, then from flags. Each key is also a flag."""

import argparse
import dataclasses
import difflib
import math
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

FORMAT_VERSION = 1
MAX_FILE_BYTES = 1 << 16

_NULLS = ("", "~", "null", "none")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_KINDS = {int: "a whole number", float: "a number", bool: "true or false"}


def setting(
    default: Any,
    help: str,
    *,
    choices: tuple[str, ...] = (),
    above: float = -math.inf,
    least: float = -math.inf,
    most: float = math.inf,
    replaces: str | None = None,
) -> Any:
    """A dataclass field. Giving it clears the key it `replaces`, if an earlier source set that."""
    rules = {"choices": choices, "above": above, "least": least, "most": most, "replaces": replaces}
    return dataclasses.field(default=default, metadata={"help": help, **rules})


@dataclasses.dataclass(frozen=True)
class _Key:
    kind: type
    optional: bool
    many: bool
    rules: Mapping[str, Any]

    def parse(self, texts: list[str]) -> Any:
        if (self.optional or self.many) and len(texts) == 1 and texts[0].lower() in _NULLS:
            return () if self.many else None
        return tuple(map(self._parse_one, texts)) if self.many else self._parse_one(texts[0])

    def _parse_one(self, text: str) -> Any:
        if self.kind is str:
            choices = self.rules["choices"]
            if choices and text.lower() not in choices:
                raise ValueError(f"must be one of {', '.join(choices)}, got {text!r}")
            return text.lower() if choices else text
        try:
            value = _BOOLEANS[text.lower()] if self.kind is bool else self.kind(text)
            finite = math.isfinite(value)
        except (KeyError, ValueError, OverflowError):
            finite = False
        if not finite:
            raise ValueError(f"must be {_KINDS[self.kind]}, got {text!r}")
        if value <= self.rules["above"]:
            raise ValueError(f"must be above {self.rules['above']}, got {text}")
        if value < self.rules["least"]:
            raise ValueError(f"must be at least {self.rules['least']}, got {text}")
        if value > self.rules["most"]:
            raise ValueError(f"must be at most {self.rules['most']}, got {text}")
        return value


def _keys(schema: Any) -> dict[str, _Key]:
    keys = {}
    for field in dataclasses.fields(schema):
        origin = typing.get_origin(field.type)
        kind: Any = typing.get_args(field.type)[0] if origin else field.type
        keys[field.name] = _Key(kind, origin is types.UnionType, origin is tuple, field.metadata)
    return keys


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, schema: type) -> None:
    group = parser.add_argument_group("config keys (a flag overrides the file)")
    for name, key in _keys(schema).items():
        form: dict[str, Any] = {"nargs": "*" if key.many else 1}
        if key.kind is bool:
            form = {"action": argparse.BooleanOptionalAction}
        elif key.rules["choices"]:
            form["metavar"] = "{" + ",".join(key.rules["choices"]) + "}"
        group.add_argument(flag_of(name), help=key.rules["help"], **form)


def packaged_configs(schema: type | None = None) -> dict[str, Path]:
    """The configs that come with the package, which a checkout keeps beside it; or one job's."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    files = sorted(folder.glob("*.yaml"))
    if schema is not None:
        keys = _keys(schema)
        files = [file for file in files if all(key.value in keys for key, _ in _mapping(file))]
    return {file.stem: file for file in files}


def find_config(name: str) -> Path:
    """A file, or else the packaged config called `orl`, `orl.yaml` or `configs/orl.yaml`."""
    path, packaged = Path(name).expanduser(), packaged_configs()
    if path.is_file():
        return path
    if str(path.parent) in (".", "configs") and path.stem in packaged:
        return packaged[path.stem]
    raise ValueError(f"config {name!r} is neither a file nor one of {', '.join(packaged)}")


def load(schema: type, file: Path, flags: argparse.Namespace, base: Path | None = None) -> Any:
    """An instance of `schema`: its defaults, then `base`'s values, the file's and the flags'."""
    keys = _keys(schema)
    from_flags = {
        name: (flag_of(name), given if isinstance(given, list) else [str(given)])
        for name in keys
        if (given := getattr(flags, name, None)) is not None
    }
    values: dict[str, Any] = {}
    for source in (_read(base, keys) if base else {}, _read(file, keys), from_flags):
        parsed = {}
        for name, (where, texts) in source.items():
            try:
                parsed[name] = keys[name].parse(texts)
            except ValueError as error:
                raise ValueError(f"{where} {error}") from None
            if parsed[name] is not None:
                values.pop(keys[name].rules["replaces"], None)
        values.update(parsed)
    return schema(**values)


def dump(config: Any) -> str:
    """YAML that `load` reads back."""
    values = {"format_version": FORMAT_VERSION, **dataclasses.asdict(config)}
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, default_flow_style=False)


def _read(file: Path, keys: dict[str, _Key]) -> dict[str, tuple[str, list[str]]]:
    """Each key's place and text. YAML's own types are not used: to it, `5e-4` is a string."""
    entries: dict[str, tuple[str, list[str]]] = {}
    for key_node, node in _mapping(file):
        name, place = str(key_node.value), f"{file}, line {key_node.start_mark.line + 1}:"
        if name == "format_version":
            if not isinstance(node, yaml.ScalarNode):
                raise ValueError(f"{place} format_version must be one value")
            if node.value != str(FORMAT_VERSION):
                raise ValueError(f"{place} format version {node.value} needs a newer mpsoftmax")
            continue
        if name not in keys:
            similar = difflib.get_close_matches(name, keys, n=1)
            hint = f"did you mean {similar[0]!r}?" if similar else "--help lists the keys"
            raise ValueError(f"{place} unknown config key {name!r}; {hint}")
        if name in entries:
            raise ValueError(f"{place} {name} is given twice")
        items = node.value if keys[name].many and isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise ValueError(
                f"{place} {name} must be {'a flat list' if keys[name].many else 'one value'}"
            )
        entries[name] = (f"{place} {name}", [item.value for item in items])
    return entries


def _mapping(file: Path) -> list[tuple[yaml.ScalarNode, yaml.Node]]:
    if file.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{file} is too large for a config (over {MAX_FILE_BYTES} bytes)")
    try:
        with file.open("rb") as stream:
            root = yaml.compose(stream, yaml.BaseLoader)
    except RecursionError:
        raise ValueError(f"{file} is nested too deep: a key takes a value or a flat list") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(root, yaml.MappingNode) or not all(
        isinstance(key, yaml.ScalarNode) for key, _ in root.value
    ):
        raise ValueError(f"{file} must hold `key: value` lines")
    return root.value
