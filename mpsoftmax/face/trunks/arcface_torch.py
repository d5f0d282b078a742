"""Finds the trunk in a PyTorch checkpoint, such as arcface_torch's `model.pt`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mpsoftmax.convert.torch_files import HEAD_NAME, read_tensors, unwrapped
from mpsoftmax.face.trunks.architectures import BUILT_IN, TrunkSpec
from mpsoftmax.face.trunks.frameworks import framework_of, initial_model
from mpsoftmax.face.trunks.model import Model


def read_state_dict(path: Path, own: TrunkSpec | None = None) -> Model:
    """The weights of the user's `own` trunk, or else of the built-in one with their names.

    A built-in trunk's input is then 112 by 112.
    """
    tensors = read_tensors(path)
    from mpsoftmax.face.trunks.torch import host_weights  # By now PyTorch is known to be there.

    tensors = {name: t for name, t in tensors.items() if not name.endswith("num_batches_tracked")}
    matches = list(_built_in_trunks(tensors) if own is None else _users_trunks(tensors, own))
    found = {match.prefix: match for match in matches if not (match.missing or match.extra)}
    if len(found) > 1:
        places = " and ".join(repr(prefix.rstrip(".")) for prefix in found)
        raise ValueError(f"{path} holds several trunks, under {places}: save one of them alone")
    if not found:
        hint = "; name a trunk of your own with --trunk" if own is None else ""
        fault = _fault(tensors, matches, own)
        raise ValueError(f"{path} is not a trunk that mpsoftmax can read: {fault}{hint}")
    (match,) = found.values()
    weights = host_weights({name: tensors[match.prefix + unwrapped(name)] for name in match.names})
    note = match.classifier and f"{match.classifier} in {path.name} is left out as a classifier"
    try:
        return Model(match.spec, weights, note=note)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error


class _Match(NamedTuple):
    """How the tensors under a prefix, such as `state_dict.backbone.`, fit a trunk."""

    prefix: str
    spec: TrunkSpec
    names: list[str]
    missing: set[str]
    extra: set[str]  # Without those of a head.
    classifier: str  # A head that only its shape shows, or else empty.


def _fault(tensors: dict[str, Any], matches: list[_Match], own: TrunkSpec | None) -> str:
    if close := [match for match in matches if 2 * len(match.missing) < len(match.names)]:
        match = min(close, key=lambda match: len(match.missing) + len(match.extra))
        if match.missing:
            return f"it lacks {match.prefix + min(match.missing)!r}, a weight of {match.spec.name}"
        return f"{match.spec.name} has no place for its weight {match.prefix + min(match.extra)!r}"
    wanted = f"none of {', '.join(BUILT_IN)}" if own is None else f"not those of {own.name}"
    return f"its weights, such as {next(iter(tensors), None)!r}, are {wanted}"


def _built_in_trunks(tensors: dict[str, Any]) -> Iterator[_Match]:
    # Of two trunks with the same weights, the caller's dict keeps the later one.
    for name in reversed(BUILT_IN):
        shapes = TrunkSpec(name).shapes()
        first, *_, last = shapes
        for prefix in _prefixes(tensors, first):
            # ViTs of one depth have the same names, and differ in width.
            if tensors[prefix + first].shape[-1:] == shapes[first][-1:]:
                width = tensors[prefix + last].numel() if prefix + last in tensors else 1
                yield _match(tensors, prefix, TrunkSpec(name, width), list(shapes))


def _users_trunks(tensors: dict[str, Any], own: TrunkSpec) -> Iterator[_Match]:
    if framework_of(own) == "torch":
        names = list(initial_model(own, seed=0).weights)
        for prefix in _prefixes(tensors, unwrapped(names[0])):
            yield _match(tensors, prefix, own, names)


def _prefixes(tensors: dict[str, Any], name: str) -> list[str]:
    return [key.removesuffix(name) for key in tensors if f".{key}".endswith(f".{name}")]


def _match(tensors: dict[str, Any], prefix: str, spec: TrunkSpec, names: list[str]) -> _Match:
    wanted = set(map(unwrapped, names))
    below = {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
    extra = {name: below[name] for name in below.keys() - wanted if not HEAD_NAME.match(name)}
    classifier = _classifier(extra, wanted, spec.embedding_size)
    unknown = set() if classifier else set(extra)
    return _Match(prefix, spec, names, wanted - below.keys(), unknown, classifier)


def _classifier(extra: dict[str, Any], trunk: set[str], width: int) -> str:
    """Its name, if `extra` is one linear layer outside the trunk, from embeddings to classes."""
    layers = {name.partition(".")[0] for name in extra}
    matrices = [name for name, tensor in extra.items() if tensor.ndim > 1]
    if len(layers) != 1 or len(matrices) != 1 or layers & {x.partition(".")[0] for x in trunk}:
        return ""
    shape = tuple(extra[matrices[0]].shape)
    # A square one is more likely the embedding's own last layer.
    return matrices[0] if len(shape) == 2 and shape.count(width) == 1 and len(extra) <= 2 else ""
