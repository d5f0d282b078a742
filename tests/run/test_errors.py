import subprocess
import sys

import pytest

from mpsoftmax import cli


@pytest.mark.parametrize("missing", ["tensorboard", "matplotlib"])
@pytest.mark.parametrize(("command", "extra"), [("train", "face"), ("train-lm", "text")])
def test_a_requirement_of_both_jobs_names_this_jobs_extra(command, extra, missing, tmp_path):
    argv = [command, "--cpu", "--framework", "gluon", "--output", str(tmp_path / "run")]
    code = (
        f"import sys; sys.modules[{missing!r}] = None; "
        f"from mpsoftmax import cli; sys.exit(cli.main({argv!r}))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.endswith(f"install mpsoftmax with the `{extra}` extra\n")


def failing(monkeypatch, capsys, fault):
    monkeypatch.setattr("mpsoftmax.lm.command.run", fault)
    assert cli.main(["train-lm"]) == 1
    return capsys.readouterr().err


def refuse(args):
    raise ValueError("train.txt is empty")


def test_bad_input_shows_its_traceback_only_when_asked(monkeypatch, capsys):
    line = "mpsoftmax: error: train.txt is empty\n"
    assert failing(monkeypatch, capsys, refuse) == line
    monkeypatch.setenv("MPSOFTMAX_TRACEBACK", "1")
    printed = failing(monkeypatch, capsys, refuse)
    assert printed.startswith("Traceback") and "in refuse" in printed and printed.endswith(line)


@pytest.mark.parametrize("bug", [lambda args: None + 1, lambda args: max([])])
def test_a_bug_keeps_its_traceback(monkeypatch, capsys, bug):
    printed = failing(monkeypatch, capsys, bug)
    assert printed.startswith("Traceback") and "in <lambda>" in printed
