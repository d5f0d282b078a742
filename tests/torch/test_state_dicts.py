"""`torch.distributed.checkpoint`, in which each rank writes and reads its own rows."""

import copy
import io
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel as DDP

from mpsoftmax.torch import AdaFace, ArcFace, keep_sharded, local_state_dict
from mpsoftmax.torch.saving.row_server import RowServer
from tests.reference import assert_close
from tests.torch.harness import DEVICE
from tests.torch.ranks import run_ranks
from tests.torch.wrapped import Dense, Model, arrays_of, my_batch, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
OPTIONS = {"margin": AdaFace(scale=8), "sub_centers": 2}
WAYS = ["save", "copied", "sent", "async", "async-writer"]


def wrapped(model):
    if not dist.is_initialized():
        return model
    # So DDP keeps its buckets, and with them the order of its sums.
    return DDP(keep_sharded(model), find_unused_parameters=True)


def assert_same(model, other):
    torch.testing.assert_close(arrays_of(model), arrays_of(other), rtol=0, atol=0)


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def save_with_pytorchs_optimizer(folder):
    model = Model(**OPTIONS)
    ddp, optimizers = wrapped(model), model.make_optimizers(False, adam=True)
    train(ddp, optimizers, range(2))
    state = dict(zip(("model", "optimizer"), get_state_dict(ddp, optimizers)))
    dcp.save(state, checkpoint_id=folder / "stored")


def resume_with_pytorchs_optimizer(folder):
    model = Model(seed=1, **OPTIONS)
    ddp, optimizers = wrapped(model), model.make_optimizers(False, adam=True)
    weights, states = get_state_dict(ddp, optimizers)
    dcp.load({"model": weights, "optimizer": states}, checkpoint_id=folder / "stored")
    set_state_dict(ddp, optimizers, model_state_dict=weights, optim_state_dict=states)
    train(ddp, optimizers, range(2, 4))
    Dense(Model(**OPTIONS), adam=True).train(range(4)).assert_equals(model)


def resumable(seed, weight_dtype):
    model = Model(seed=seed, weight_dtype=weight_dtype, **OPTIONS)
    # A trunk without optimizer state, and with the same gradient at any number of ranks.
    model.trunk.requires_grad_(False)
    optimizer = model.make_optimizers(True, adam=weight_dtype == "float32")[1]
    return {"model": model, "optimizer": optimizer}


def save_with_a_shard_optimizer(folder):
    for dtype in ("float32", "bfloat16"):
        model, optimizer = (state := resumable(0, dtype)).values()
        train(model, [optimizer], range(2))
        dcp.save(state, checkpoint_id=folder / dtype)


def resume_with_a_shard_optimizer(folder):
    model, optimizer = resumable(0, "float32").values()
    weights, states = get_state_dict(model, optimizer)
    assert "head.weight" in states["state"]
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=states)
    for dtype, tolerance in (("float32", 1e-5), ("bfloat16", 1e-2)):
        straight, resumed = resumable(0, dtype), resumable(1, dtype)
        dcp.load(resumed, checkpoint_id=folder / dtype)
        train(straight["model"], [straight["optimizer"]], range(2))
        (expected,), (found,) = (s["optimizer"].state.values() for s in (straight, resumed))
        assert found.keys() == expected.keys() and found["step"] == 2
        for key in expected:
            assert_close(found[key], expected[key], tolerance)
        train(resumed["model"], [resumed["optimizer"]], range(2, 3))


def save_in_every_way(folder):
    model = Model(bias=True)
    dcp.save({"model": model}, checkpoint_id=folder / "save")
    # As `async_save` hands it to another process.
    staged = DefaultStager(StagingOptions(False, False, False, False)).stage(model.state_dict())
    sent = ForkingPickler.loads(ForkingPickler.dumps(staged))
    dcp.save({"model": sent}, checkpoint_id=folder / "sent")
    dcp.async_save({"model": model}, checkpoint_id=folder / "async").result()
    writer = dcp.FileSystemWriter(folder / "async-writer")
    dcp.async_save({"model": model}, storage_writer=writer).result()


def load_every_way(folder):
    for way in WAYS:
        model = Model(seed=1, bias=True)
        dcp.load({"model": model}, checkpoint_id=folder / way)
        assert_same(model, Model(bias=True))


def sampling_goes_on(save, load):
    models = [Model(200, seed, sample_rate=0.2) for seed in (0, 1)]
    trainers = [(wrapped(m), [torch.optim.SGD(m.parameters(), 0.1)]) for m in models]
    train(*trainers[0], range(2), 200)
    save(models[0])
    load(models[1])
    for trainer in trainers:
        train(*trainer, range(2, 4), 200)
    assert_same(*models)


def sampling_goes_on_in_both_formats(folder):
    path, files = folder / "sampled", []
    sampling_goes_on(
        lambda model: dcp.save({"model": model}, checkpoint_id=path),
        lambda model: dcp.load({"model": model}, checkpoint_id=path),
    )
    sampling_goes_on(
        lambda model: files.append(reloaded(model.state_dict())),
        lambda model: model.load_state_dict(files.pop()),
    )


def a_state_with_no_whole_is_refused(folder):
    model = Model()
    train(wrapped(model), [optimizer := torch.optim.Adafactor(model.parameters())], range(1))
    with pytest.raises(dcp.CheckpointException, match="no meaning on other ranks"):
        dcp.save({"optimizer": optimizer}, checkpoint_id=folder / "adafactor")
    with pytest.raises(ValueError, match="local_state_dict"):
        reloaded(optimizer.state_dict())
    optimizer.load_state_dict(reloaded(local_state_dict(optimizer)))


def save(folder):
    with mock.patch.object(RowServer, "fetch", side_effect=AssertionError("rows were fetched")):
        save_with_pytorchs_optimizer(folder)
        save_with_a_shard_optimizer(folder)
        save_in_every_way(folder)
    copied = {key: value.clone() for key, value in Model(bias=True).state_dict().items()}
    dcp.save({"model": copy.deepcopy(copied)}, checkpoint_id=folder / "copied")
    sampling_goes_on_in_both_formats(folder)
    a_state_with_no_whole_is_refused(folder)


def load(folder):
    resume_with_pytorchs_optimizer(folder)
    resume_with_a_shard_optimizer(folder)
    load_every_way(folder)
    model = Model(seed=1, bias=True)
    model.load_state_dict(torch.load(folder / "whole.pt", weights_only=True)["model"])
    assert_same(model, Model(bias=True))


def load_on_ranks(folder):
    load(folder)
    with torch.device("meta"):
        model = Model(bias=True)
    state = {"model": model.state_dict()}
    dcp.load(state, checkpoint_id=folder / "one")
    model.load_state_dict(state["model"], assign=True)
    assert_same(model, Model(bias=True))


def test_a_distributed_checkpoint_moves_between_rank_counts(tmp_path):
    run_ranks(save, 3, folder=tmp_path)
    dcp_to_torch_save(tmp_path / "save", tmp_path / "whole.pt")
    load(tmp_path)
    dcp.save({"model": Model(bias=True)}, checkpoint_id=tmp_path / "one")
    run_ranks(load_on_ranks, 2, folder=tmp_path)


def a_plain_head_refuses_the_weights_of_a_margin(folder):
    trained, plain = Model(margin=ArcFace()), Model(seed=1)
    trained.head.save(folder)
    dcp.save({"model": trained}, checkpoint_id=folder / "dcp")
    tensors = safetensors.torch.load(safetensors.torch.save(trained.state_dict()))
    for load, margin in (
        (lambda model: model.head.load(folder), r"ArcFace\(margin"),
        (lambda model: model.load_state_dict(reloaded(trained.state_dict())), "ArcFace"),
        (lambda model: model.load_state_dict(reloaded(local_state_dict(trained))), "ArcFace"),
        (lambda model: model.load_state_dict(tensors), "a margin"),
        (lambda model: dcp.load({"model": model}, checkpoint_id=folder / "dcp"), "a margin"),
    ):
        with pytest.warns(UserWarning, match=f"trained with {margin}"):
            load(plain)
        for call in (plain, lambda x, _: plain.head.predict(x)):
            with pytest.raises(ValueError, match=f"trained with {margin}"):
                call(*my_batch(0, 29))
        plain.head.set_weight(plain.head.get_weight())
        load(other := Model(seed=1, margin=ArcFace()))
        for model in (plain, other):
            assert (model.head.get_weight() == trained.head.get_weight()).all()
            assert model(*my_batch(0, 29)).isfinite()
    with torch.device("meta"):
        plain = Model()
    with pytest.warns(UserWarning, match="trained with a margin"):
        plain.load_state_dict(tensors, assign=True)
    with pytest.raises(ValueError, match="trained with a margin"):
        plain.to(DEVICE)(*my_batch(0, 29))


def test_a_margin_is_not_lost_by_any_format(tmp_path):
    a_plain_head_refuses_the_weights_of_a_margin(tmp_path)
    run_ranks(a_plain_head_refuses_the_weights_of_a_margin, 2, folder=tmp_path / "ranks")


def test_sampling_goes_on_in_one_process(tmp_path):
    sampling_goes_on_in_both_formats(tmp_path)


def test_a_distributed_checkpoint_of_the_first_release_loads(tmp_path):
    given, model = Model(), Model(seed=1)
    dcp.save({"model": reloaded(given.state_dict())}, checkpoint_id=tmp_path)
    dcp.load({"model": model}, checkpoint_id=tmp_path)
    assert_same(model, given)
