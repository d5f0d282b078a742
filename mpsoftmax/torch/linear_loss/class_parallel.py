"""A weight whose rows are spread over ranks, as a DTensor. Every rank has the whole batch."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from mpsoftmax.torch import compat
from mpsoftmax.torch.linear_loss.records import Inputs, Scores, Settings
from mpsoftmax.torch.step.graphs import capturing

# Ranks may have rounded their copies of the batch differently. Other data differs by about 1.4.
_SAME_BATCH = 0.05


def local_inputs(inputs: Inputs) -> tuple[Inputs, str]:
    """This rank's plain tensors, still in the graph, and the name of the ranks' group."""
    weight = inputs.weight
    assert isinstance(weight, DTensor)
    if weight.placements != (Shard(0),):
        raise ValueError(
            "a DTensor linear_weight must be sharded by rows over a mesh of one dimension, with "
            f"placements (Shard(0),), not {weight.placements}"
        )
    mesh, bias = weight.device_mesh, inputs.bias
    if bias is not None:
        if not isinstance(bias, DTensor):
            bias = DTensor.from_local(bias, mesh, [Replicate()])
        bias = bias.redistribute(mesh, [Shard(0)]).to_local()
    x, labels = _whole(inputs.x), _whole(inputs.labels)
    class_weights = None if inputs.class_weights is None else _whole(inputs.class_weights)
    return Inputs(x, weight.to_local(), bias, labels, class_weights), mesh.get_group().group_name


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class ClassGroup:
    """The ranks that share the classes."""

    def __init__(self, name: str, num_classes: int) -> None:
        self._group = compat.group_named(name)  # An operator takes a group only by name.
        # DTensor's rule: the last shards are short, or empty.
        self.largest_shard = -(-num_classes // self._group.size())
        self.first_class = self.largest_shard * self._group.rank()

    def gather(self, mine: Tensor) -> Tensor:
        """One all-gather, along a new first axis."""
        everyone = mine.new_empty((self._group.size(), *mine.shape))
        dist.all_gather(list(everyone), mine, self._group)
        return everyone

    def check_same_batch(self, x: Tensor, labels: Tensor) -> None:
        """FSDP's weights look the same as tensor-parallel ones, but each rank has its own batch."""
        checksum = (labels * torch.arange(1, len(labels) + 1, device=x.device)).sum()
        length = torch.linalg.vector_norm(x, dtype=torch.float32)
        numbers = torch.stack([checksum.new_full((), len(x)), checksum % 2**24, length])
        everyone = self.gather(torch.cat([numbers, x.sum(0, dtype=torch.float32)])).cpu()
        exact, lengths, sums = everyone[:, :2], everyone[:, 2], everyone[:, 3:]
        distances = torch.linalg.vector_norm(sums - sums[0], dim=1)
        if (exact != exact[0]).any() or (distances > _SAME_BATCH * lengths).any():
            raise ValueError(
                "with a DTensor linear_weight every rank must pass the same input and target, and "
                "these differ. Under FSDP, call this function inside the forward method of "
                "the module that was given to fully_shard, where the weight is whole"
            )

    def merge(self, mine: Scores) -> Scores:
        """One all-gather of two numbers a row."""
        others, target = self.gather(torch.stack(mine)).unbind(1)
        return Scores(others.logsumexp(0), target.sum(0))

    def add_up(self, part: Tensor) -> None:
        """One all-reduce, in place."""
        dist.all_reduce(part, group=self._group)


def class_group(settings: Settings, unchecked: Inputs | None = None) -> ClassGroup | None:
    """None if this rank has all classes. The ranks compare their `unchecked` batches."""
    if settings.group_name is None:
        return None
    group = ClassGroup(settings.group_name, settings.num_classes)
    if unchecked is not None and not capturing(unchecked.x.device):
        group.check_same_batch(unchecked.x, unchecked.labels.flatten())
    return group
