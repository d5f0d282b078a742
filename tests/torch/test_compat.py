"""Each private name in `compat.py` still means what the head takes it for."""

import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.optim.optimizer import (
    _default_to_fused_or_foreach,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._foreach_utils import _has_foreach_support

from mpsoftmax.torch import ShardedSoftmaxHead, ShardSGD, compat
from tests.torch.ranks import on_ranks, wait_for

aten = torch.ops.aten


def test_versions_and_schemas():
    tensor = torch.zeros(3)
    tensor[:1].detach().add_(1)
    assert compat.version(tensor) == 1
    assert compat.metadata_of(torch.nn.Linear(1, 1).state_dict()) == {"": {"version": 1}}
    assert compat.writes(aten.add_.Tensor) and not compat.writes(aten.add.Tensor)


@pytest.mark.parametrize(
    "write", [lambda t: t.add_(1), lambda t: t.data.add_(1), torch.Tensor.numpy]
)
def test_any_way_to_write_is_seen(write):
    unwritten = compat.watch_writes(tensor := torch.zeros(3))
    assert tensor.sum() == 0 and unwritten(tensor.detach())
    write(tensor)
    assert not unwritten(tensor)


def test_helpers_for_lists_of_tensors():
    tensors = [torch.tensor([3.0, 4.0]), torch.tensor([[2.0]])]
    compat.foreach_copy(tensors, compat.unflatten(compat.flatten(tensors) * 2, tensors))
    assert list(compat.foreach_norm(tensors)) == [10, 4]
    assert compat.sparse_values(tensors[0].to_sparse()).tolist() == [6, 8]
    assert issubclass(torch.nn.InstanceNorm2d, compat.Normalizer)


def test_the_head_keeps_pytorchs_fast_paths(monkeypatch):
    head = ShardedSoftmaxHead(5, 4)
    optimizer = ShardSGD(head, 0.1)
    head(torch.ones(1, 4), torch.tensor([1])).backward()
    assert _has_foreach_support([head.weight.grad], head.device)
    module = sys.modules["torch.optim.optimizer"]
    monkeypatch.setattr(module, "_get_foreach_kernels_supported_devices", lambda: ["cpu"])
    assert _default_to_fused_or_foreach([head.weight], False) == (False, True)
    assert compat.takes_hooks(optimizer)
    assert compat.skips_on_device(torch.optim.SGD(head.parameters(), fused=True))
    assert not compat.skips_on_device(torch.optim.SGD(head.parameters()))


def test_hooks_and_the_profiler_see_a_shard_optimizers_step():
    optimizer, seen = ShardSGD(ShardedSoftmaxHead(5, 4), 0.1), []
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        with register(lambda *_: seen.append(None)):
            optimizer.step()
    assert len(seen) == 4
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert "Optimizer.step#ShardSGD.step" in [event.name for event in profile.events()]


@on_ranks(2, ["gloo"])
def test_groups_and_ddp():
    group = dist.new_group(timeout=timedelta(seconds=77))
    assert compat.timeout_of(group) == timedelta(seconds=77)
    assert compat.group_named(group.group_name) is group
    compat.store_of(group).add("key", 1)
    dist.barrier()
    assert compat.store_of(group).add("key", 0) == 2
    before = compat.collectives_issued()
    work = dist.barrier(group, async_op=True) if dist.get_rank() == 0 else None
    if work is not None:
        assert not compat.gloo_is_idle()
    compat.store_of(group).set(f"asked {dist.get_rank()}", "")
    compat.store_of(group).wait(["asked 0"])
    (work or dist.barrier(group, async_op=True)).wait()
    wait_for(compat.gloo_is_idle)
    name = group.group_name
    assert compat.collectives_issued() == before | {name: before[name] + 1}
    compat.make_ddp_ignore(model := torch.nn.Linear(2, 2), ["bias"])
    assert "bias" in compat.ignored_by_ddp(model)
    assert "bias" in torch.nn.parallel.DistributedDataParallel(model).parameters_to_ignore


@pytest.mark.slow
def test_lightnings_optimizers():
    from lightning.pytorch import LightningModule

    head = ShardedSoftmaxHead(5, 4)
    given = [torch.optim.SGD(head.parameters()), ShardSGD(head, 0.1)]
    schedule = torch.optim.lr_scheduler.StepLR(given[1], 1)
    optimizers, (config,) = compat.lightning_optimizers(
        LightningModule(), (given, [schedule]), ShardSGD
    )
    assert optimizers == given and config.scheduler is schedule
    with pytest.raises(RuntimeError, match="multiple optimizers"):
        compat.lightning_optimizers(LightningModule(), given, ())
