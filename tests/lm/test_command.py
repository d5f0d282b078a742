import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mpsoftmax.core.checkpoint import Checkpoint
from mpsoftmax.lm.job import LMJob
from mpsoftmax.lm.model import LAYER_ARRAYS
from tests.face.training.runs import start_ranks

FRAMEWORKS = ["--framework gluon --gpus 2", "--framework torch --gpus 1"]


def logged(run, key):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line[key] for line in lines if key in line}


def dense_perplexity(directory, file):
    """Of a stored tied model in float64, over the text as one stream."""
    stored, head = Checkpoint(directory, "lstm"), Checkpoint(directory / "head", "head")
    words, width = stored.values["words"], stored.values["width"]
    weight, bias = (torch.tensor(head.whole(name)).double() for name in ("weight", "bias"))
    lstm = torch.nn.LSTM(width, width, 2).double()
    names = [f"{layer}.{name}" for layer in range(2) for name in LAYER_ARRAYS]
    lstm.load_state_dict(
        {k: torch.tensor(stored.whole(n)) for k, n in zip(lstm.state_dict(), names)}
    )
    tokens = ["<eos>", *file.read_text().replace("\n", " <eos> ").split()]
    numbers = torch.tensor([words.index(token if token in words else "<unk>") for token in tokens])
    logits = lstm(weight[numbers[:-1]])[0] @ weight.T + bias
    return torch.nn.functional.cross_entropy(logits, numbers[1:]).exp().item()


def test_a_run_beats_the_unigram_model_and_either_framework_scores_it(command, tiny, text):
    summary = command(f"{tiny} --framework torch --steps 120 --validate-every 60 --output run")
    assert summary["test_perplexity"] < summary["unigram_perplexity"] / 2
    assert (summary["words"], summary["test_unknown_share"]) == (23, 1 / 113)
    exact = dense_perplexity(Path("run/best"), text / "test.txt")
    for framework in ("gluon", "torch"):
        report = command(f"--evaluate run --framework {framework} --batch-size 1")
        assert report["test_perplexity"] == pytest.approx(exact, rel=1e-5)
    half = command("--evaluate run --precision bfloat16 --batch-size 1")["test_perplexity"]
    assert 1e-6 < abs(half / exact - 1) < 0.01


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ("--momentum 0.5 --schedule step", 2),
        ("--no-tied --accumulate 2", 1),
        ("--optimizer adamw --lr 0.01 --weight-decay 0.5", 2),
    ],
)
def test_both_frameworks_follow_the_same_losses(command, tiny, flags, ranks):
    flags = f"{tiny} --steps 14 --lr 5 {flags}"
    gluon = command(f"{flags} --framework gluon --gpus {3 - ranks} --output gluon")
    for process in start_ranks(f"train-lm {flags} --output torch".split(), ranks):
        status, last_line = process.end()
        assert status == 0, last_line
    other = json.loads(Path("torch/summary.json").read_text())
    assert (other["framework"], other["devices"]) == ("torch", ranks)
    assert logged("torch", "loss") == pytest.approx(logged("gluon", "loss"), rel=1e-4)
    assert other["test_perplexity"] == pytest.approx(gluon["test_perplexity"], rel=1e-4)


@pytest.mark.parametrize("optimizer", ["", "--optimizer adamw --lr 0.01 --gradient-samples 2"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_resumed_run_goes_on_bit_for_bit(command, tiny, framework, optimizer):
    flags = f"{tiny} {framework} {optimizer} --dropout 0.3 --schedule step --validate-every 5"
    whole = command(f"{flags} --steps 8 --output whole")
    command(f"{flags} --steps 5 --output parts")
    resumed = command("--resume parts --steps 8")
    assert logged("parts", "loss") == logged("whole", "loss")
    assert resumed["test_perplexity"] == whole["test_perplexity"]


def test_stalls_lower_the_rate_and_end_the_run_on_its_best_weights(command, tiny, monkeypatch):
    flags = f"{tiny} --framework torch --schedule step --validate-every 2 --max-stalls 2"
    scores = iter([9.0, 8.0, 9.0, 8.0, 8.5, 8.2])  # Two for the first run, four for the second.
    monkeypatch.setattr(LMJob, "evaluate", lambda _: {"perplexity/valid": next(scores)})
    at_its_best = command(f"{flags} --steps 4")
    summary = command(f"{flags} --steps 50 --output run")
    assert list(logged("run", "lr").values()) == [20] * 6 + [5] * 2
    assert (summary["steps"], summary["best_step"], summary["valid_perplexity"]) == (8, 4, 8)
    assert summary["test_perplexity"] == at_its_best["test_perplexity"]


def test_pytorch_needs_neither_mxnet_nor_gluonnlp(tiny):
    example = Path(__file__).parents[2] / "examples" / "train_lm.py"
    program = (
        f"import runpy, sys; sys.path.insert(0, {str(example.parents[1])!r});"
        "sys.modules.update(mxnet=None, gluonnlp=None);"
        f"runpy.run_path({str(example)!r}, run_name='__main__')"
    )
    flags = f"{tiny} --framework torch --steps 2 --precision bfloat16".split()
    done = subprocess.run([sys.executable, "-c", program, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Unigram   perplexity 21.03" in done.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpus 10", "batch_size is 9, but each of the 10 devices"),
        ("--batch-size 999", "the train split has only 665 tokens"),
        ("--framework gluon --precision bfloat16", "bfloat16 needs --framework torch"),
        ("--data nowhere", "nowhere is neither a folder nor"),
        ("--evaluate text", "text is not a run"),
        ("--evaluate text --resume", "--evaluate takes no"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(refusal, tiny, flags, message):
    assert message in refusal(f"{tiny} {flags}")
    assert not Path("runs").exists()


def test_a_diverged_model_gets_no_score(refusal, tiny):
    assert "has diverged" in refusal(f"{tiny} --framework torch --steps 1 --lr 1e30 --output run")
    assert not Path("run/best").exists()


def test_other_text_and_a_damaged_model_are_refused(command, refusal, tiny, text):
    command(f"{tiny} --framework torch --steps 1 --output run")
    train = text / "train.txt"
    train.write_text(train.read_text().replace("w7", "seven"))
    assert "its checksum of the words is" in refusal("--resume run --steps 2")
    manifest = Path("run/best/lstm.json")
    manifest.write_text(manifest.read_text().replace('"layers": 2', '"layers": 1'))
    assert "lstm.json is damaged" in refusal("--evaluate run")
