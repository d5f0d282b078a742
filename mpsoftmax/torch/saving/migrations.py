"""Reads what earlier releases stored of a head or its optimizer."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

import torch

from mpsoftmax.torch.distributed.collectives import OneRank
from mpsoftmax.torch.step import inputs
from mpsoftmax.torch.step.recompute import DeviceSamplingState

# A pickle names each class by its module. These modules of 0.1.0 and 0.2.0 have moved.
_MOVED: dict[str, list[Any]] = {
    "collectives": [OneRank],
    "call_state": [DeviceSamplingState],
    "batch": [inputs.FixedBatches, inputs.LocalBatch, inputs.GlobalBatch],
}
for _name, _classes in _MOVED.items():
    _module = sys.modules[f"mpsoftmax.torch.{_name}"] = ModuleType(f"mpsoftmax.torch.{_name}")
    vars(_module).update({kind.__name__: kind for kind in _classes})


# What heads kept beside their settings. A copy makes it afresh.
_TRANSIENT = (
    "_call_kinds _checked_range _classes _deferred _fixed_batches _in_users_graph _late "
    "_later_checks _placement _recent_calls _rows _shard in_features"
)


def pickled_head(attributes: dict[str, Any]) -> dict[str, Any]:
    """A head of 0.1.0 lacks two settings."""
    kept = {name: value for name, value in attributes.items() if name not in _TRANSIENT.split()}
    return {"_fixed_batch": False, "_follows_default_group": True} | kept


# Until 0.2.0, a Shard optimizer's only group ended in a scalar that stood for the gradient.


def pickled_optimizer(attributes: dict[str, Any]) -> dict[str, Any]:
    if "trains" in attributes:
        attributes["heads"] = attributes.pop("trains")[:1]
        attributes["param_groups"][0]["params"].pop()
    return attributes


def optimizer_state(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    group, *others = state["param_groups"]
    *places, last = group["params"] or [None]
    if others or last in state["state"] or len(places) != len(optimizer.param_groups[0]["params"]):
        return state
    return state | {"param_groups": [group | {"params": places}]}


def saved_optimizer(values: dict[str, Any], parameters: int) -> None:
    """`values` are of a checkpoint that `save_optimizer` wrote."""
    if values["optimizer"].startswith("Shard") and values["parameters"][parameters:] == [[]]:
        del values["parameters"][-1], values["state"][-1]
