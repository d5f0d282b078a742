"""`ShardedHeadStrategy` in real processes, against the dense float64 model."""

import os
import signal

import pytest
import torch

from mpsoftmax.torch import AdaFace, clip_grad_norm_
from tests.reference import assert_close
from tests.torch.harness import DEVICE
from tests.torch.ranks import BACKENDS, join_group, my_rank, on_ranks, run_ranks
from tests.torch.wrapped import Dense, Model, arrays_of, batch_of, my_batch

pytestmark = pytest.mark.slow
OPTIONS = [{"bias": True}, {"margin": AdaFace(scale=8), "sub_centers": 2}]
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def make_module(deferred, seed=0, adam=False, manual=False, classes=29, **options):
    """Lightning is imported only here, since that takes seconds."""
    from tests.torch.lightning_module import Classifier

    return Classifier(
        Model(classes, seed, **(options or OPTIONS[deferred])), deferred, adam, manual
    )


def make_trainer(size, epochs=1, start_method="popen", **arguments):
    from lightning.pytorch import Trainer

    from mpsoftmax.lightning import ShardedHeadStrategy

    # With that flag DDP keeps its buckets, and with them the order of its sums.
    ours = ShardedHeadStrategy(start_method=start_method, find_unused_parameters=True)
    arguments = {"strategy": ours, "enable_checkpointing": False, **QUIET, **arguments}
    # Each rank that has a GPU sees only that one, as on a machine of its own.
    places = {"devices": 1, "num_nodes": size} if DEVICE.type == "cuda" else {"devices": size}
    return Trainer(accelerator=DEVICE.type, max_epochs=epochs, **places, **arguments)


def join():
    local = "NODE_RANK" if DEVICE.type == "cuda" else "LOCAL_RANK"
    os.environ.update({"LOCAL_RANK": "0", local: str(my_rank())})
    join_group()


def clipping_and_accumulation(size, module):
    dense = Dense(module.model).train(range(4), max_norm=0.2, accumulate=2)
    trainer = make_trainer(size, gradient_clip_val=0.2, accumulate_grad_batches=2)
    trainer.fit(module)
    assert len(module.model.head.weight) <= 10
    assert trainer.global_step == 2
    dense.assert_equals(module.model)


def mixed_precision(size, deferred):
    from lightning.pytorch.plugins import MixedPrecision

    module = make_module(deferred)
    dense = Dense(module.model).train(range(4), max_norm=0.2)
    make_trainer(size, gradient_clip_val=0.2, precision="bf16-mixed").fit(module)
    dense.assert_equals(module.model, 3e-2)

    # The step that overflows, on one rank's shard alone if it has a stored gradient, is skipped.
    module, scaler = make_module(deferred, bias=True), torch.amp.GradScaler(DEVICE.type, 256)
    module.spoiled_step = 1
    dense = Dense(module.model).train([0, 2, 3], max_norm=0.2)
    plugin = MixedPrecision("16-mixed", DEVICE.type, scaler)
    make_trainer(size, gradient_clip_val=0.2, plugins=[plugin]).fit(module)
    dense.assert_equals(module.model, 5e-3)
    assert scaler.get_scale() == 128


def manual_optimization(size):
    module = make_module(True, manual=True)
    module.clip = lambda: clip_grad_norm_(module, 0.2)
    dense = Dense(module.model).train(range(4), max_norm=0.2)
    make_trainer(size).fit(module)
    dense.assert_equals(module.model)


def refusals(size):
    with pytest.raises(ValueError, match="ShardedHeadStrategy"):
        make_trainer(size, strategy="ddp").fit(make_module(False))


def sampling_resumes(size, folder):
    modules = [make_module(True, seed, classes=200, sample_rate=0.2) for seed in (0, 0, 1)]
    make_trainer(size, 2).fit(modules[0])
    (trainer := make_trainer(size)).fit(modules[1])
    trainer.save_checkpoint(folder / "sampled.ckpt")
    make_trainer(size, 2).fit(modules[2], ckpt_path=folder / "sampled.ckpt")
    expected, _, resumed = (arrays_of(module.model) for module in modules)
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)


def first(folder, size=3):
    from lightning.pytorch.callbacks import ModelCheckpoint

    early = [make_module(deferred) for deferred in (False, True, False, False, True)]
    join()
    for module in early[:2]:
        clipping_and_accumulation(size, module)
        mixed_precision(size, module.deferred)
    clipping_and_accumulation(size, make_module(False))
    manual_optimization(size)
    sampling_resumes(size, folder)

    # Lightning's own strategy replicates a head that was made before the group.
    dense = Dense(early[2].model).train(range(4))
    make_trainer(size, strategy="ddp").fit(early[2])
    dense.assert_equals(early[2].model)

    for module in early[3:]:
        module.adam, callback = True, ModelCheckpoint(folder, str(module.deferred))
        make_trainer(size, callbacks=[callback], enable_checkpointing=True).fit(module)
    refusals(size)


def resume(size, module, folder, **arguments):
    dense = Dense(make_module(module.deferred).model, adam=True).train(range(8))
    trainer = make_trainer(size, 2, **arguments)
    trainer.fit(module, ckpt_path=folder / f"{module.deferred}.ckpt")
    dense.assert_equals(module.model)
    assert trainer.lr_scheduler_configs[0].scheduler.milestones == {9: 1}


def second(folder, size=2):
    early = [make_module(deferred, seed=1, adam=True) for deferred in (False, True, False)]
    join()
    for module in early[:2]:
        resume(size, module, folder)
    (result,) = make_trainer(size).validate(
        early[2], ckpt_path=folder / "False.ckpt", verbose=False
    )
    early[2].to(DEVICE)  # Lightning leaves a module on the CPU.
    with torch.no_grad():
        assert result["loss"] == pytest.approx(early[2].model(*my_batch(0, 29)).item())
    Dense(make_module(False).model, adam=True).train(range(4)).assert_equals(early[2].model)


@pytest.mark.parametrize("backend", BACKENDS)
def test_it_trains_and_resumes_on_other_numbers_of_ranks(backend, tmp_path):
    run_ranks(first, 3, backend, joined=False, folder=tmp_path)
    run_ranks(second, 2, backend, joined=False, folder=tmp_path)
    resume(1, make_module(False, seed=1, adam=True), tmp_path, strategy="auto")


@on_ranks(2, ["gloo"], joined=False)
def test_slurms_signal_in_the_middle_of_a_step_leaves_a_checkpoint(tmp_path):
    from lightning.pytorch.callbacks import LambdaCallback
    from lightning.pytorch.plugins.environments import SLURMEnvironment
    from lightning.pytorch.trainer.connectors import signal_connector

    rank, commands = my_rank(), []
    slurm = {"NTASKS": 2, "NTASKS_PER_NODE": 2, "NODEID": 0, "JOB_ID": 7}
    slurm |= {"PROCID": rank, "LOCALID": rank}
    os.environ.update({f"SLURM_{name}": str(value) for name, value in slurm.items()})
    signal_connector.call = lambda command: commands.append(command) or 0
    join_group()

    def interrupt(trainer, module, *_):
        if module.step == 1:
            signal.raise_signal(signal.SIGUSR1)

    # One rank gets it before the head's backward pass, and the other after.
    hook = LambdaCallback(**{"on_before_backward" if rank else "on_after_backward": interrupt})
    settings = {"plugins": [SLURMEnvironment()], "callbacks": [hook], "default_root_dir": tmp_path}
    make_trainer(2, **settings).fit(make_module(True))
    assert commands == ([["scontrol", "requeue", "7"]] if rank == 0 else [])
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    saved, module = torch.load(tmp_path / "hpc_ckpt_1.ckpt"), make_module(True)
    dense = Dense(module.model).train(range(2))
    module.load_state_dict(saved["state_dict"])
    dense.assert_equals(module.model)
    assert saved["global_step"] == 2


@on_ranks(3, joined=False)
def test_ranks_with_different_numbers_of_batches_finish():
    from tests.torch.lightning_module import Evaluated

    module, rank = Evaluated(Model(bias=True)), my_rank()
    dense, (x, labels) = Dense(module.model), batch_of(0, 29)
    join()
    # Lightning deals these 7 rows out as 3, 2 and 2.
    loader = torch.utils.data.DataLoader(x[:7], batch_size=2)
    found = torch.cat(make_trainer(3).predict(module, loader))
    with torch.no_grad():
        embeddings = module.model.trunk(x.cpu()).double()
        logits = embeddings @ dense.arrays[4].T + dense.arrays[5]
    assert found.tolist() == logits.topk(2).indices[:7][rank::3].tolist()

    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    rows = ([0, 1, 2], [3], [4, 5]), ([6], [7, 8, 9], [10, 11])
    loaders = [[(x[[row]], labels[[row]]) for row in parts[rank]] for parts in rows]
    loaders = [torch.utils.data.DataLoader(batches, batch_size=None) for batches in loaders]
    trainer = make_trainer(3, use_distributed_sampler=False)
    for number, result in enumerate(trainer.validate(module, loaders, verbose=False)):
        assert_close(*result.values(), losses[6 * number : 6 * number + 6].mean())


def test_spawned_ranks_hand_back_the_whole_head(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    module = make_module(True)
    dense = Dense(module.model).train(range(4))
    make_trainer(2, start_method="spawn").fit(module)
    dense.assert_equals(module.model)
