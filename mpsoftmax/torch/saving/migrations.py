"""Reads what earlier releases pickled."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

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


def pickled_head(attributes: dict[str, Any]) -> dict[str, Any]:
    """A head of 0.1.0 lacks these two."""
    return {"_fixed_batch": False, "_follows_default_group": True} | attributes
