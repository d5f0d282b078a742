"""A head inside DDP and FSDP2, in real processes, against the dense float64 model."""

import copy
import warnings
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from mpsoftmax.torch import (
    AdaFace,
    ArcFace,
    StepGuard,
    clip_grad_norm_,
    keep_sharded,
    save_optimizer,
)
from mpsoftmax.torch.distributed import drift
from tests.reference import assert_close
from tests.torch.harness import DEVICE
from tests.torch.ranks import join_group, my_rank, on_ranks
from tests.torch.wrapped import Dense, Model, arrays_of, my_batch, train

OPTIONS = [{"bias": True}, {"margin": AdaFace(scale=8), "sub_centers": 2}]


@on_ranks(3)
def test_ddp_leaves_kept_heads_alone():
    for classes, options in zip((29, 30), OPTIONS):
        for deferred in (False, True):
            model = Model(classes, **options)
            dense, ddp = Dense(model), DDP(keep_sharded(model), find_unused_parameters=deferred)
            clip = partial(clip_grad_norm_, ddp, 0.2)
            train(ddp, model.make_optimizers(deferred), range(3), classes, clip)
            dense.train(range(3), max_norm=0.2).assert_equals(model)


@on_ranks(3, ["gloo"])
def test_a_compiled_model_and_a_copy_stay_kept():
    model = keep_sharded(Model())
    DDP(torch.compile(model, backend="eager"))
    twin = copy.deepcopy(model)
    train(DDP(twin), twin.make_optimizers(False), range(2))
    Dense(model).train(range(2)).assert_equals(twin)


@on_ranks(3)
def test_a_head_that_ddp_overwrites_raises():
    message = r"the head 'head'.*keep_sharded\(model\)"
    with pytest.raises(ValueError, match=message):
        DDP(Model(29))
    for options in ({}, {"broadcast_buffers": False}, {"init_sync": False}):
        ddp = DDP(Model(30), **options)
        with pytest.raises(ValueError, match=message):
            ddp(*my_batch(0, 30))
    with pytest.raises(ValueError, match="before DistributedDataParallel"):
        keep_sharded(ddp)
    model = Model(30)
    dist.broadcast(model.head.class_range, 0)
    model.head.class_range += 0
    with pytest.raises(ValueError, match="keep_sharded"):
        model(*my_batch(0, 30))


@on_ranks(3, ["gloo"])
def test_a_head_on_fewer_ranks_than_ddp_raises():
    group, _ = dist.new_subgroups_by_enumeration([[0, 1], [2]])
    if dist.get_rank() < 2:
        with pytest.raises(ValueError, match="over 2 ranks, and DistributedDataParallel spans 3"):
            DDP(keep_sharded(Model(process_group=group)))


@on_ranks(3, ["gloo"])
def test_zero_redundancy_over_a_shard_raises():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = Model(30)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    with pytest.raises(ValueError, match="an optimizer of its own"):
        train(DDP(keep_sharded(model)), [optimizer], range(1), 30)


@on_ranks(3, ["gloo"])
def test_optimizers_that_look_across_rows_are_refused_or_named():
    ddp = DDP(keep_sharded(model := Model(30)))
    with pytest.raises(ValueError, match="LBFGS would take its step from this rank's shard"):
        torch.optim.LBFGS(model.parameters()).step(lambda: None)
    with pytest.warns(UserWarning, match="Adafactor takes each shard"):
        train(ddp, [torch.optim.Adafactor(model.parameters())], range(1), 30)


@on_ranks(3, ["gloo"])
def test_a_clip_by_hand_that_makes_the_trunks_drift_raises():
    model = Model(margin=ArcFace(scale=8))
    ddp, optimizers = DDP(keep_sharded(model)), model.make_optimizers(False, adam=True)

    def clip():
        norm = torch.stack([p.grad.norm() for p in model.parameters()]).norm()
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), 0.2, norm)

    # It starts late, when the first comparisons are over.
    train(ddp, optimizers, range(3))
    with pytest.raises(ValueError, match=r"drifted apart.*clip_grad_norm_"):
        train(ddp, optimizers, range(50), clip=clip)


@on_ranks(3, joined=False)
def test_early_heads_are_sharded_by_keep_sharded():
    early = [make_early(my_rank(), deferred) for deferred in (True, False)]
    join_group()
    for deferred in (False, True):
        # Each rank has other weights, and an optimizer that has taken a step. Rank 0's count.
        model, optimizers, dense = early.pop()
        ddp = DDP(keep_sharded(model))
        assert len(model.head.weight) == (10, 10, 9)[dist.get_rank()]
        assert type(optimizers[-1]).__name__ == ("ShardSGD" if deferred else "SGD")
        train(ddp, optimizers, range(1, 3))
        dense.train(range(3)).assert_equals(model)


def make_early(rank, deferred):
    model = Model(**OPTIONS[deferred])
    optimizers, dense = model.make_optimizers(deferred), Dense(model)
    train(model, optimizers, range(1))
    with torch.no_grad():
        model.head.weight += rank
    return model, optimizers, dense


@on_ranks(3, ["gloo"], joined=False)
def test_whole_heads_are_right_or_refused():
    whole = [Model() for _ in range(6)]
    join_group()
    model = whole.pop()
    dense = Dense(model)
    train(DDP(model), model.make_optimizers(False), range(3))
    dense.train(range(3)).assert_equals(model)

    model = whole.pop()

    def average_by_hand():
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad.div_(dist.get_world_size()))

    train(model, model.make_optimizers(False), range(3), clip=average_by_hand)
    dense.assert_equals(model)

    refusal = partial(pytest.raises, ValueError, match="before the process group.*keep_sharded")
    for deferred in (False, True):
        model = whole.pop()
        before, model.trunk = model.head.get_weight(), DDP(model.trunk)
        with refusal():
            train(model, model.make_optimizers(deferred), range(1))
        assert (model.head.get_weight() == before).all()
    with torch.no_grad():
        assert model(*my_batch(0, 29)).isfinite()

    model = whole.pop()
    model(*my_batch(0, 29)).backward()
    model.head.weight.data -= model.head.weight.grad
    with refusal():
        model(*my_batch(1, 29))

    drift.PATIENCE = timedelta(seconds=0.01)
    if dist.get_rank() == 1:
        model = whole.pop()
        train(model, model.make_optimizers(False), range(3))


@on_ranks(3)
def test_fsdp_works_beside_the_head(tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    shard = partial(fully_shard, mesh=init_device_mesh(DEVICE.type, (dist.get_world_size(),)))
    with pytest.raises(ValueError, match=r"ignored_params=set\(head.parameters\(\)\)"):
        shard(Model())
    for deferred, options in enumerate(OPTIONS):
        model = Model(**options)
        dense = Dense(model)
        shard(model, ignored_params=set(model.head.parameters()))
        # Over gloo, PyTorch 2.8's FSDP otherwise sums the gradients that it should average.
        model.set_force_sum_reduction_for_comms(True)
        optimizers = model.make_optimizers(deferred, joint=False)
        guard = StepGuard(model, optimizers, clip=partial(clip_grad_norm_, model, 0.2))

        def passes(step, spoil=False, model=model):
            loss = model(*my_batch(step, 29))
            loss.backward()
            if spoil and dist.get_rank() == 1:
                model.trunk[0].weight.grad.to_local().fill_(torch.inf)
            return loss

        for step in range(3):
            guard.step(partial(passes, step))
        dense.train(range(3), max_norm=0.2).assert_equals(model)
        before = arrays_of(model)
        guard.step(partial(passes, 3, spoil=True))
        assert guard.skipped.endswith("Model.trunk.0.weight on rank 1")
        torch.testing.assert_close(arrays_of(model), before, rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"torch\.distributed\.checkpoint"):
        save_optimizer(model, optimizers[0], tmp_path)


@on_ranks(2, ["gloo"])
def test_whatever_flattens_or_overwrites_the_shards_is_refused():
    from torch.distributed.fsdp import FullyShardedDataParallel

    wrap = partial(FullyShardedDataParallel, device_id=torch.device("cpu"))
    for original in (False, True):
        with pytest.raises(ValueError, match="FullyShardedDataParallel would mix up"):
            wrap(Model(), use_orig_params=original)
    dense = Dense(model := Model())
    assert_close(wrap(model, ignored_states=[model.head])(*my_batch(0, 29)), dense.loss())

    # As DeepSpeed's first two stages do.
    model = Model()
    vector_to_parameters(parameters_to_vector(model.parameters()), model.parameters())
    with pytest.raises(ValueError, match="DeepSpeed, or another tool that flattens"):
        model(*my_batch(0, 29))

    model = Model(30)
    torch.nn.init.normal_(model.head.weight)  # Shards may start alike.
    train(model, model.make_optimizers(True), range(1), 30)
    dist.broadcast(model.head.weight.data, 0)
    with pytest.raises(ValueError, match="have become copies of rank 0's"):
        model(*my_batch(0, 30))


@on_ranks(1)
def test_a_group_of_one_rank():
    test_ddp_leaves_kept_heads_alone.__wrapped__()
    dense = Dense(model := Model())
    with pytest.warns(UserWarning, match="needed the elements"):
        train(DDP(model), model.make_optimizers(True), range(3))
    dense.train(range(3)).assert_equals(model)


@on_ranks(2, joined=False)
def test_a_group_that_was_given_no_backend():
    model = Model()
    dense = Dense(model)
    join_group(backend=None)
    train(DDP(keep_sharded(model)), model.make_optimizers(True), range(2))
    dense.train(range(2)).assert_equals(model)


def test_one_process_needs_no_group():
    model = Model()
    dense = Dense(model)
    assert keep_sharded(model) is model
    train(model, model.make_optimizers(True), range(2))
    dense.train(range(2)).assert_equals(model)
    with pytest.raises(TypeError, match="not a list"):
        keep_sharded([model])


@on_ranks(4, ["gloo"])
def test_ddp_may_join_copies_of_the_same_shard():
    warnings.filterwarnings("ignore", "something needed the elements")
    shards, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    copies, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    for deferred, view in ((False, True), (True, False)):
        model = Model(process_group=shards)
        dense, optimizers = Dense(model), model.make_optimizers(deferred)
        both = torch.nn.Module()
        both.trunk = DDP(model.trunk)
        both.head = DDP(model.head, process_group=copies, gradient_as_bucket_view=view)
        clip = partial(clip_grad_norm_, model, 0.2)
        train(partial(Model.forward, both), optimizers, range(3), clip=clip)
        dense.train(range(3), max_norm=0.2).assert_equals(model)
