"""Finds the trunk in a PyTorch checkpoint, such as arcface_torch's `model.pt`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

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
    found = dict(_built_in_trunks(tensors) if own is None else _users_trunks(tensors, own))
    if len(found) > 1:
        places = " and ".join(repr(prefix.rstrip(".")) for prefix in found)
        raise ValueError(f"{path} holds several trunks, under {places}: save one of them alone")
    if not found:
        wanted = f"none of {', '.join(BUILT_IN)}" if own is None else f"not those of {own.name}"
        hint = "; name a trunk of your own with --trunk" if own is None else ""
        raise ValueError(
            f"{path} is not a trunk that mpsoftmax can read: its weights, such as "
            f"{next(iter(tensors), None)!r}, are {wanted}{hint}"
        )
    ((prefix, (spec, names)),) = found.items()
    weights = host_weights({name: tensors[prefix + unwrapped(name)] for name in names})
    try:
        return Model(spec, weights)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error


Found = Iterator[tuple[str, tuple[TrunkSpec, list[str]]]]


def _built_in_trunks(tensors: dict[str, Any]) -> Found:
    # Of two trunks with the same weights, the caller's dict keeps the later one.
    for name in reversed(BUILT_IN):
        shapes = TrunkSpec(name).shapes()
        first, *_, last = shapes
        for prefix in _prefixes(tensors, shapes):
            # ViTs of one depth have the same names, and differ in width.
            if tensors[prefix + first].shape[-1:] == shapes[first][-1:]:
                yield prefix, (TrunkSpec(name, tensors[prefix + last].numel()), list(shapes))


def _users_trunks(tensors: dict[str, Any], own: TrunkSpec) -> Found:
    if framework_of(own) == "torch":
        names = list(initial_model(own, seed=0).weights)
        for prefix in _prefixes(tensors, map(unwrapped, names)):
            yield prefix, (own, names)


def _prefixes(tensors: dict[str, Any], names: Iterable[str]) -> Iterator[str]:
    """Each prefix, such as `state_dict.backbone.`, under which are these and at most a head."""
    wanted = set(names)
    probe = min(wanted)
    for key in tensors:
        if f".{key}".endswith(f".{probe}"):
            prefix = key.removesuffix(probe)
            below = {name.removeprefix(prefix) for name in tensors if name.startswith(prefix)}
            if wanted <= below and all(HEAD_NAME.match(name) for name in below - wanted):
                yield prefix
