"""However a model is saved on several ranks, the file has every class, all of one moment."""

import copy
import gc
import sys
import time
import weakref
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.swa_utils import AveragedModel

from mpsoftmax.torch import ArcFace, ShardSGD, keep_sharded, local_state_dict
from mpsoftmax.torch.distributed import listener
from mpsoftmax.torch.saving import row_server, state_dicts
from tests.reference import assert_close
from tests.torch.harness import DEVICE
from tests.torch.ranks import BACKENDS, on_ranks, run_ranks, wait_for
from tests.torch.wrapped import SGD, Dense, Model, arrays_of, my_batch, train


def start(deferred=True, adam=False, **options):
    listener.POLL_SECONDS = 0.02
    model = Model(**options or {"bias": True})
    # DDP broadcasts it as each step begins, so that is where ranks wait for one that saves.
    model.register_buffer("broadcast", torch.zeros(1, device=DEVICE), persistent=False)
    wrapped = DDP(keep_sharded(model)) if dist.is_initialized() else model
    return model, wrapped, model.make_optimizers(deferred, adam)


def on_first(action):
    if dist.get_rank() == 0:
        action()


def save_while_the_others_go_on(folder, deferred, fixed):
    model, ddp, optimizers = start(deferred, adam=True, bias=True, fixed_batch=fixed)
    for step in range(8):
        # One rank is still before the step when it is asked for its rows.
        late = step == 5 and dist.get_rank() == 2
        train(ddp, optimizers, [step], clip=lambda late=late: time.sleep(0.3 * late))
        if step == 5 and dist.get_rank() == 0:
            states = [optimizer.state_dict() for optimizer in optimizers]
            torch.save([model.state_dict(), *states], folder / "six.pt")
    # The program's last act, when the others have left `main` and the group.
    if dist.get_rank() == 0:
        time.sleep(0.5)
        safetensors.torch.save_model(model.cpu() if fixed else model, folder / "last.safetensors")
    dist.destroy_process_group()


def resume(folder, deferred):
    dense = Dense(Model(bias=True), adam=True).train(range(8))
    model, ddp, optimizers = start(deferred, adam=True, bias=True, seed=1)
    for owner, state in zip([model, *optimizers], torch.load(folder / "six.pt"), strict=True):
        owner.load_state_dict(state)
    train(ddp, optimizers, range(6, 8))
    dense.assert_equals(model)
    model = Model(bias=True, seed=1)
    model.load_state_dict(safetensors.torch.load_file(folder / "last.safetensors"))
    dense.assert_equals(model)


@pytest.mark.parametrize(("deferred", "fixed"), [(False, False), (True, True)])
@pytest.mark.parametrize("backend", BACKENDS)
def test_rank_0_saves_alone_and_any_number_of_ranks_resume(backend, deferred, fixed, tmp_path):
    options = {"folder": tmp_path, "deferred": deferred}
    statuses = run_ranks(
        save_while_the_others_go_on, 3, backend, exits=True, fixed=fixed, **options
    )
    assert statuses == [0] * 3
    resume(**options)
    if backend == "gloo":
        run_ranks(resume, 2, **options)


@on_ranks(3)
def test_averages_are_saved_while_the_others_wait_in_a_barrier(tmp_path):
    model, ddp, optimizers = start()
    averaged, by_hand, by_entries = AveragedModel(model), *(copy.deepcopy(model) for _ in "ab")
    history = [arrays_of(model)[4]]
    for step in range(2):
        train(ddp, optimizers, [step])
        history.append(arrays_of(model)[4])
        averaged.update_parameters(model)
        for old, new in zip(by_hand.parameters(), model.parameters()):
            old.data.mul_(0.5).add_(new.data, alpha=0.5)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(row_server.RowServer, "fetch", None)
            for old, new in zip(by_entries.state_dict().values(), model.state_dict().values()):
                old.copy_(old * 0.5 + 0.5 * new)
    states = [each.state_dict() for each in (averaged.module, by_hand, by_entries)]
    on_first(lambda: torch.save([state["head.weight"] for state in states], tmp_path / "file"))
    dist.barrier()
    moving = history[0] / 4 + history[1] / 4 + history[2] / 2
    for found, expected in zip(
        torch.load(tmp_path / "file"), [sum(history[1:]) / 2, moving, moving]
    ):
        assert_close(found, expected, 1e-6)
    assert by_entries(*my_batch(0, 29)).isfinite()


@on_ranks(3)
def test_rows_of_different_moments_are_refused(tmp_path):
    model, ddp, optimizers = start()

    def save_late(write):
        wait_for(lambda: len(list(tmp_path.glob(f"{write} *"))) == 2)
        with pytest.raises(RuntimeError, match="rank 1 says that its rows are of another moment"):
            torch.save(model.state_dict(), tmp_path / "file")

    # Between the backward pass and the step.
    train(ddp, optimizers, [0], clip=lambda: on_first(lambda: save_late("step")))
    (tmp_path / f"step {dist.get_rank()}").touch()
    # While other weights are swapped in, with no barrier.
    before = model.head.weight.data.clone()
    model.head.weight.data.mul_(2)
    on_first(lambda: save_late("swap"))
    model.head.weight.data.copy_(before)
    (tmp_path / f"swap {dist.get_rank()}").touch()
    train(ddp, optimizers, [1])
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="no such head"):
            torch.save(copy.deepcopy(model).state_dict(), tmp_path / "file")
    dist.barrier()


@on_ranks(3, ["gloo"])
def test_every_rank_may_copy_its_state_dict_and_write_at_once():
    model, ddp, optimizers = start()
    train(ddp, optimizers, [0])
    expected = arrays_of(model)
    time.sleep(0.2 * dist.get_rank())
    backup = copy.deepcopy(model.state_dict())
    model.load_state_dict({name: value * 0 for name, value in backup.items()})
    assert not arrays_of(model)[4].any()
    model.load_state_dict(backup)
    torch.testing.assert_close(arrays_of(model), expected, rtol=0, atol=0)


@on_ranks(2, ["gloo"])
def test_an_entry_behaves_as_the_whole_array(tmp_path):
    model, _, _ = start()
    entry, expected = model.head.state_dict()["weight"], arrays_of(model)[4].float()
    assert entry.shape == (29, 8) and model.head.state_dict()["class_range"].tolist() == [0, 29]
    for write in (
        lambda array: array[13:20].mul_(2),
        lambda array: array.__setitem__(28, 1.0),
        lambda array: array.view(-1)[-3:].copy_(torch.arange(3)),
        lambda array: array.add_(torch.arange(29)[:, None]),
    ):
        write(entry), write(expected)
        assert torch.equal(entry, expected)
    assert torch.equal(torch.from_numpy(model.head.get_weight()), expected)
    assert torch.equal((entry * 2 + entry).half(), (expected * 3).half())
    with pytest.raises(ValueError, match="set_weight"):
        entry.normal_()
    doubled = entry * 2
    entry.zero_()
    with pytest.raises(RuntimeError, match="only this rank's rows"):
        doubled.sum()

    model.head.set_weight(expected)
    on_first(lambda: torch.save(model, tmp_path / "pickle"))
    dist.barrier()
    whole = torch.load(tmp_path / "pickle", weights_only=False)
    assert torch.equal(whole.head.weight, expected)
    assert_close(keep_sharded(whole)(*my_batch(0, 29)), model(*my_batch(0, 29)))


@on_ranks(2, ["gloo"])
def test_local_files_load_only_on_their_own_rank(tmp_path):
    for deferred in (False, True):
        model, ddp, optimizers = start(deferred, classes=30)
        dense = Dense(model).train(range(3))
        train(ddp, optimizers, range(2), 30)
        states = [local_state_dict(owner) for owner in (model, *optimizers)]
        assert states[0]["head.weight"].data_ptr() == model.head.weight.data_ptr()
        torch.save(states, tmp_path / str(dist.get_rank()))
        dist.barrier()
        own, other = (torch.load(tmp_path / str(dist.get_rank() ^ flip)) for flip in (0, 1))
        for owner, state in ((model, other[0]), (optimizers[-1], other[-1])):
            with pytest.raises(ValueError, match=r"holds classes .* and this rank holds"):
                owner.load_state_dict(state)
        model, ddp, optimizers = start(deferred, classes=30, seed=1)
        for owner, state in zip((model, *optimizers), own):
            owner.load_state_dict(state)
        train(ddp, optimizers, [2], 30)
        dense.assert_equals(model)


@on_ranks(2, ["gloo"])
def test_a_host_without_room_hears_of_it_at_the_first_step():
    model, ddp, optimizers = start()
    state_dicts.psutil.virtual_memory = lambda: SimpleNamespace(available=100)
    if dist.get_rank() == 0:
        with pytest.warns(UserWarning, match=r"all rows of the head take.*head\.save"):
            train(ddp, optimizers, [0])
        with pytest.raises(MemoryError, match=r"head\.save"):
            copy.deepcopy(model.state_dict())
    else:
        train(ddp, optimizers, [0])


@on_ranks(2, ["gloo"])
def test_memory_is_freed_once_no_rank_can_ask_for_it():
    model, ddp, optimizers = start()
    train(ddp, optimizers, [0])
    arrays = [model.head.weight, optimizers[1].state[model.head.weight]["momentum_buffer"]]
    arrays = [weakref.ref(array.untyped_storage()) for array in arrays]
    del model, ddp, optimizers

    def freed():
        time.sleep(0.2)  # A collection keeps the listener from running.
        gc.collect()
        return all(array() is None for array in arrays) and not row_server._servers

    wait_for(freed)


def fail_in(how, folder):
    listener.ABSENT_SECONDS = 0.3
    _, ddp, optimizers = start()
    train(ddp, optimizers, [0])
    if dist.get_rank() == 1:
        sys.exit(3) if how == "exit" else 1 / 0
    train(ddp, optimizers, range(1, 3))
    (folder / "went on").touch()


@pytest.mark.parametrize("how", ["exit", "raise"])
def test_a_rank_that_fails_outside_the_head_ends_the_job(how, tmp_path):
    """The others wait in DDP, whose timeout is longer than `run_ranks` waits."""
    assert all(run_ranks(fail_in, 3, exits=True, how=how, folder=tmp_path))
    assert not list(tmp_path.iterdir())


def trained_by_the_trainer(folder):
    from tests.torch.trainer_model import Classifier, Config, make_trainer

    listener.POLL_SECONDS = 0.02
    model = Classifier(Config())
    trainer = make_trainer(keep_sharded(model), folder / "run")
    trainer.train()
    trainer.save_model(folder / "model")
    trainer.accelerator.wait_for_everyone()
    loaded = Classifier.from_pretrained(folder / "model")
    assert len(loaded.head.weight) == len(model.head.weight) < 29
    assert (loaded.head.get_weight() == model.head.get_weight()).all()

    fused = keep_sharded(Classifier(Config()))
    make_trainer(fused, folder / "fused", ShardSGD(fused, **SGD)).train()
    assert not fused.head._state.warned_of_storing


@pytest.mark.slow
def test_the_hugging_face_trainer_saves_resumes_and_clips(tmp_path):
    from tests.torch.trainer_model import Classifier, Config, Plain, make_trainer

    run_ranks(trained_by_the_trainer, 3, folder=tmp_path)
    first = Classifier(Config()).head.get_weight()
    for run, optimizer in (("run", None), ("fused", torch.optim.SGD)):
        dense = Plain(Classifier(Config()))
        make_trainer(
            dense, tmp_path / "dense", optimizer and optimizer(dense.parameters(), **SGD)
        ).train()
        resumed = Classifier(Config())
        trainer = make_trainer(
            resumed, tmp_path / "resumed", optimizer and ShardSGD(resumed, **SGD)
        )
        trainer.train(str(tmp_path / run / "checkpoint-2"))
        for model in (resumed, Classifier.from_pretrained(tmp_path / run / "checkpoint-4")):
            assert_close(
                model.head.get_weight() - first, dense.weight.detach().numpy() - first, 2e-4
            )

    Classifier(Config(arcface=True)).save_pretrained(tmp_path / "margin")
    assert Classifier.from_pretrained(tmp_path / "margin").head.class_range.tolist() == [0, 29]
    with pytest.warns(UserWarning, match="trained with a margin"):
        plain = Classifier.from_pretrained(tmp_path / "margin", config=Config())
    with pytest.raises(ValueError, match="trained with a margin"):
        plain.head.predict(torch.ones(1, 16))


@on_ranks(2, ["gloo"])
def test_a_head_inside_the_users_graph_says_how_to_save():
    model = Model(margin=ArcFace(), fixed_batch=True)
    model.head._state.in_users_graph = True
    with pytest.raises(RuntimeError, match=r"head\.save"):
        copy.deepcopy(model.state_dict())
