"""What both jobs share, tried on the language model, whose runs are the quickest."""

import errno
import json
import os
import resource
import sys
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from mpsoftmax.core import checkpoint
from mpsoftmax.lm.job import LMJob
from mpsoftmax.run import checkpoints
from tests.crashes import contents
from tests.face.training import runs
from tests.lm.test_command import logged

FOREIGN = (
    "checkpoints/epoch_20.pt checkpoints/step-1000/model.pt checkpoints/step-7.partial/model.pt "
    "tensorboard/events.out.tfevents.1700000000.host.1.0 best/model.onnx last/head/notes.txt"
)


@pytest.fixture
def flags(tiny):
    return f"{tiny} --framework torch --width 8 --schedule step --output run"


def write(names):
    for name in names.split():
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        Path("run", name).write_text("lr: 1")


def test_other_programs_files_stay(command, flags):
    write(FOREIGN)
    before = contents("run")
    for more in ("--resume --steps 2", "--resume --steps 4", "--overwrite --steps 1"):
        command(f"{flags} --checkpoint-every 1 {more}")
        assert before.items() <= contents("run").items()
    assert runs.steps_kept("run") == [1] and len(list(Path("run/tensorboard").iterdir())) == 2


@pytest.mark.parametrize(
    "name",
    ["config.yaml", "metrics.jsonl", "best/model.safetensors", "checkpoints/step-000000009/a.pt"],
)
def test_another_programs_file_with_one_of_our_names_is_refused(refusal, flags, name):
    write(name)
    for more in ("", "--resume"):
        line = refusal(f"{flags} {more}")
        assert "another program" in line and name[:13] in line and "--resume" not in line
    assert contents("run") == {Path(name): b"lr: 1"}


def test_a_run_whose_config_was_tidied_by_hand_is_still_a_run(command, flags):
    command(f"{flags} --steps 1")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("format_version: 1", "# Mine"), "utf-16")
    assert command("--resume run --steps 2")["steps"] == 2


def test_a_link_to_scratch_space_is_followed(command, refusal, flags):
    Path("run").mkdir()
    Path("run/checkpoints").symlink_to("../scratch")
    assert "a link to ../scratch, which is missing" in refusal(flags)
    Path("scratch").mkdir()
    for more, step in (("--resume", 2), ("--overwrite", 1)):
        command(f"{flags} {more} --steps {step}")
        assert os.listdir("scratch") == [f"step-{step:09}"]


def make_validation_harder(text):
    (text / "valid.txt").write_text("words that it has never seen\n" * 9)


def forget_the_checksum(run):
    """As format version 1 stored it."""
    newest = checkpoints.stored(Path(run))[-1]
    values = checkpoint.Checkpoint(newest, "run").values
    del values["progress"]["validation_checksum"], values["progress"]["earlier_scores"]
    checkpoint.save(newest, "run", {}, values)


@pytest.mark.parametrize("older", [False, True])
def test_another_validation_set_is_not_compared_with_the_old_one(command, flags, text, older):
    flags += " --lr 5 --validate-every 10 --max-stalls 9 --resume"
    old = command(f"{flags} --steps 20")
    if older:
        forget_the_checksum("run")
    assert command(f"{flags} --steps 20")["best_step"] == old["best_step"]
    assert not list(Path("run").glob("best-*"))

    old_best = contents("run/best")
    make_validation_harder(text)
    new = command(f"{flags} --steps 30")
    scores = logged("run", "perplexity/valid")
    assert old["valid_perplexity"] < new["valid_perplexity"] == min(scores[20], scores[30])
    assert command("--evaluate run")["valid_perplexity"] == new["valid_perplexity"]
    assert contents("run/best-until-step-20") == old_best


def test_a_rate_that_stalls_have_lowered_stays_low_on_another_set(
    command, flags, text, monkeypatch
):
    scores = iter([5.0, 6.0, 90.0, 80.0, 70.0, 60.0])
    monkeypatch.setattr(LMJob, "evaluate", lambda _: {"perplexity/valid": next(scores)})
    flags += " --validate-every 1 --max-stalls 2 --resume"
    command(f"{flags} --steps 2")
    make_validation_harder(text)
    command(f"{flags} --steps 4")
    assert command(f"{flags} --steps 5")["best_step"] == 5
    assert list(logged("run", "lr").values()) == [20, 20, 5, 5, 5]


def test_another_optimizer_is_refused(command, refusal, flags):
    command(f"{flags} --steps 1")
    assert "its optimizer is sgd" in refusal("--resume run --optimizer adamw")


def fill_the_disk_at_the_first_step():
    plain = LMJob.batches

    def batches(self, start):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        return plain(self, start)

    LMJob.batches = batches


def test_a_disk_that_fills_between_checkpoints_is_named(command, flags):
    command(f"{flags} --steps 1")
    arguments = "train-lm --resume run --steps 99 --validate-every 99"
    process = runs.Process(arguments.split(), fault=fill_the_disk_at_the_first_step)
    status, line = process.end()
    assert status == 1 and "Traceback" not in process.log.read_text()
    assert "cannot write run/tensorboard/events" in line
    assert line.endswith("File too large; --resume run goes on from step-000000001")
    command("--resume run --steps 12")
    assert list(logged("run", "loss")) == list(range(1, 13))


@pytest.mark.parametrize(
    ("writer", "path"),
    [
        ("mpsoftmax.lm.model.save_trunk", "run/last"),
        ("matplotlib.figure.Figure.savefig", "run/curves.png"),
        ("mpsoftmax.run.loop.write_text", "run/summary.json"),
    ],
)
def test_each_failed_write_is_named(refusal, flags, monkeypatch, writer, path):
    def fail(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(writer, fail)
    assert refusal(f"{flags} --steps 1").endswith(
        f"cannot write {path}: No space left on device; --resume run goes on from step-000000001"
    )


def greet_as_gloo_does():
    plain = dist.init_process_group

    def init_process_group(*args, **kwargs):
        os.write(1, b"[Gloo] Rank 0 is connected to 0 peer ranks.\n")
        plain(*args, **kwargs)

    dist.init_process_group = init_process_group
    os.dup2(os.open("printed", os.O_WRONLY | os.O_CREAT), 1)


def test_a_librarys_greeting_stays_out_of_the_json(flags):
    arguments = f"train-lm {flags} --steps 1 --json".split()
    (rank,) = runs.start_ranks(arguments, 1, {0: greet_as_gloo_does})
    assert rank.end()[0] == 0 and "[Gloo]" in rank.log.read_text()
    assert json.loads(Path("printed").read_text())["steps"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_the_ranks_stop_when_their_launcher_is_killed(command, flags, training):
    flags += " --validate-every 1000000 --resume"
    launcher = psutil.Popen(
        [sys.executable, "-m", "mpsoftmax", *f"train-lm {flags} --gpus 2 --steps 999999".split()]
    )
    try:
        runs.wait_until(lambda: len(launcher.children()) == 3)  # With the resource tracker.
        metrics = Path("run/metrics.jsonl")
        runs.wait_until(lambda: not training or (metrics.exists() and metrics.read_text()))
        ranks = launcher.children()
    finally:
        launcher.kill()
    _, alive = psutil.wait_procs(ranks, 60)
    for rank in alive:
        rank.kill()
    assert not alive
    saved = runs.steps_kept("run")
    assert bool(saved) == training
    command(f"{flags} --gpus 1 --steps {sum(saved) + 1}")
