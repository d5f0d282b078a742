import os
import socket
import warnings
from functools import partial

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.forks import start_process
from tests.huggingface.models import (
    assert_same_loss,
    assert_same_step,
    batch,
    smoothed_loss,
    stock_and_fused,
    tiny_model,
)
from tests.pages import python_blocks
from tests.torch.harness import DEVICE

pytestmark = [pytest.mark.slow, pytest.mark.skipif(DEVICE.type == "cuda", reason="trains on CPUs")]


def examples():
    return [dict(zip(batch(), row)) for row in zip(*batch(rows=8).values())]


def test_the_pages_example_saves_a_trained_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (model := tiny_model()).save_pretrained("given")
    (code,) = python_blocks("language-models.md", "Hugging Face models")
    exec(code, {"name": "given", "dataset": examples()})
    tuned = type(model).from_pretrained("runs/tuned/model")
    assert tuned(**batch(rows=8)).loss < model(**batch(rows=8)).loss


def train(model, folder, **options):
    """The losses of four steps, and what evaluation finds."""
    from transformers import Trainer, TrainingArguments

    data = examples()
    arguments = TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        logging_steps=1,
        use_cpu=True,
        report_to="none",
        **options,
    )

    def metrics(evaluated):
        return {"largest_logit": evaluated.predictions.max()}

    trainer = Trainer(model, arguments, train_dataset=data, compute_metrics=metrics)
    trainer.train()
    losses, found = [row["loss"] for row in trainer.state.log_history[:4]], trainer.evaluate(data)
    trainer.compute_metrics = None
    assert trainer.evaluate(data)["eval_loss"] == pytest.approx(found["eval_loss"])
    trainer.save_model(folder / "saved")
    trainer.accelerator.wait_for_everyone()
    return [*losses, found["eval_loss"], found["eval_largest_logit"]]


def trainer_agrees_and_saves_what_was_learned(folder):
    stock, fused = stock_and_fused("qwen2")
    expected, found = train(stock, folder / "stock"), train(fused, folder / "fused")
    assert found == pytest.approx(expected, rel=1e-4) and found[3] < found[0]
    assert fused.train()(**batch()).logits is None
    reloaded = type(stock).from_pretrained(folder / "fused" / "saved")
    torch.testing.assert_close(reloaded(**batch()).loss, stock(**batch()).loss, rtol=1e-4, atol=0)


def test_trainer(tmp_path):
    trainer_agrees_and_saves_what_was_learned(tmp_path)


def smoothing_agrees(folder, **options):
    models, shapes = stock_and_fused("gemma2"), []
    models[1].lm_head.register_forward_hook(lambda layer, inputs, out: shapes.append(out.shape))
    expected, found = (train(m, folder, label_smoothing_factor=0.1, **options) for m in models)
    assert found == pytest.approx(expected, rel=3e-2 if options else 1e-4)
    assert shapes and all(len(shape) == 2 for shape in shapes)


@pytest.mark.filterwarnings("error:fuse_loss")
@pytest.mark.parametrize("options", [{}, {"bf16": True}], ids=str)
def test_trainer_with_label_smoothing(tmp_path, options):
    smoothing_agrees(tmp_path, **options)


def fsdp_agrees(rank):
    """With the output layer in the root's group, in its own, and in one with the last norm."""
    policy = MixedPrecisionPolicy(output_dtype=torch.float32)
    for group in (None, ["lm_head"], ["model.norm", "lm_head"]):
        models = stock_and_fused()
        for model in models:
            fully_shard(model.model.layers[0])
            if group:
                fully_shard([model.get_submodule(name) for name in group], mp_policy=policy)
            fully_shard(model, reshard_after_forward=True)
        for step in range(2):
            assert assert_same_step(*models, **batch(seed=2 * step + rank)).logits is None
        assert_same_loss(*models, partial(smoothed_loss, **batch(seed=rank)))


def rank_checks(rank, port, folder):
    launch = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in launch.items()}, MASTER_ADDR="127.0.0.1")
    trainer_agrees_and_saves_what_was_learned(folder)
    warnings.filterwarnings("error", "fuse_loss")
    smoothing_agrees(folder)
    assert torch.distributed.get_world_size() == 2
    fsdp_agrees(rank)
    torch.distributed.destroy_process_group()


def test_trainer_and_fsdp_on_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    processes = [start_process(rank_checks, rank, port, tmp_path) for rank in range(2)]
    for process in processes:
        process.join(300)
    assert [process.exitcode for process in processes] == [0, 0]
