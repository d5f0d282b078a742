import json
import subprocess
import sys

import pytest
from PIL import Image

from mpsoftmax.cli import main
from mpsoftmax.face.trunks.store import save_model
from mpsoftmax.face.verification.pairs import read_pairs
from mpsoftmax.face.verification.protocol import verify
from tests.face.trunks import reference
from tests.face.trunks.samples import trained_looking

MODEL = trained_looking()


@pytest.fixture
def command(tmp_path, pair_file):
    save_model(MODEL, tmp_path / "run" / "best")
    return ["verify", str(tmp_path / "run"), "--pairs", str(pair_file)]


@pytest.fixture
def expected(pair_file):
    pairs = read_pairs(pair_file)
    return verify(lambda pixels: reference.embed(MODEL, pixels), pairs, MODEL.spec.image_size)


@pytest.mark.parametrize("absent", ["torch", "mxnet"])
def test_either_framework_alone_prints_the_scores_as_json(command, expected, absent):
    program = f"import sys; sys.modules['{absent}'] = None; from mpsoftmax.cli import main; main()"
    arguments = [sys.executable, "-c", program, *command, "--json", "--far", "0.5", "1e-4"]
    output = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
    assert json.loads(output) == {
        key: pytest.approx(value, abs=1e-5) for key, value in expected.summary([0.5, 1e-4]).items()
    }


def test_text_and_roc(command, expected, tmp_path, capsys):
    assert main([*command, "--roc", str(tmp_path / "plots" / "roc.png")]) == 0
    output = capsys.readouterr().out
    assert "accuracy: {accuracy:.4f} +- {accuracy_std:.4f}".format(**expected.summary()) in output
    assert "no false accept in 6" in output
    assert Image.open(tmp_path / "plots" / "roc.png").size == (900, 675)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--far", "5"], "--far 5.0"),
        (["--far", "nan"], "--far nan"),
        (["--batch-size", "0"], "--batch-size 0"),
        (["--roc", "roc.txt"], "roc.txt"),
        (["--scores", "scores.csv"], "scores.csv"),
        (["--pixel-range", "0", "1"], "--pixel-range goes with"),
        (["--onnx-output", "y"], "--onnx-output goes with"),
        (["--pairs", "absent.txt"], "absent.txt"),
    ],
)
def test_a_bad_option_gets_one_line(command, capsys, options, message):
    assert main(command + options) == 1
    output, error = capsys.readouterr()
    assert not output and message in error and error.count("\n") == 1
