import subprocess
import sys

import pytest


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
