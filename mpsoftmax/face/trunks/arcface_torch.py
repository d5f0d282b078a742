"""Reads the trunk of an arcface_torch `model.pt` or `checkpoint_gpu_*.pt`."""

import re
from pathlib import Path

import numpy as np

from mpsoftmax.face.trunks.architectures import ARCHITECTURES, TrunkSpec
from mpsoftmax.face.trunks.model import Model

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # Added by DDP and torch.compile.


def read_state_dict(path: Path) -> Model:
    """The architecture is the one with the file's weight names; the input is 112 by 112."""
    weights = _read_weights(path)
    for name in ARCHITECTURES:
        names = list(TrunkSpec(name).shapes())
        if set(names) == set(weights):
            try:
                return Model(TrunkSpec(name, embedding_size=weights[names[-1]].size), weights)
            except ValueError as error:
                raise ValueError(f"cannot load {path}: {error}") from error
    raise ValueError(f"the weights in {path} are those of none of {', '.join(ARCHITECTURES)}")


def _read_weights(path: Path) -> dict[str, np.ndarray]:
    try:
        import torch
    except ModuleNotFoundError as error:
        raise ValueError(f"reading {path} needs PyTorch: install mpsoftmax[torch]") from error
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        state = state.get("state_dict_backbone", state)
        return {
            _WRAPPERS.sub("", name): tensor.detach().float().numpy()
            for name, tensor in state.items()
            if not name.endswith("num_batches_tracked")
        }
    except OSError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise ValueError(
            f"{path} is damaged or is not a state dict of tensors; "
            "a pickled module is refused, because loading it would run code"
        ) from error
