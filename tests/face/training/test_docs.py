import dataclasses
import re
from pathlib import Path

import pytest

from mpsoftmax import cli
from mpsoftmax.face.export.to_onnx import write_onnx
from mpsoftmax.face.training.config import FaceConfig
from tests.face.trunks.samples import trained_looking

DOCS = Path(__file__).parents[3] / "docs"
SHORT = "--cpu --trunk small --image-size 16 --batch-size 16 --epochs none --steps 2"


@pytest.mark.parametrize("page", ["faces.md", "training.md", "long-runs.md"])
def test_the_commands_run_at_a_small_size(page, faces, monkeypatch):
    monkeypatch.chdir(faces.parent)
    write_onnx(trained_looking(), Path("pretrained.onnx"))
    commands = re.findall(r"^mpsoftmax ([^#\n]*)", (DOCS / page).read_text("utf-8"), re.MULTILINE)
    commands = [command for command in commands if not command.startswith("convert")]
    assert commands
    for command in commands:
        shortened = f"{command} {SHORT}" if command.startswith("train") else command
        assert cli.main(shortened.split()) == 0, command


def test_every_key_is_documented():
    table = (DOCS / "training.md").read_text("utf-8").split("## Keys")[1].split("\n## ")[0]
    first_column = " ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE))
    keys = {field.name for field in dataclasses.fields(FaceConfig)}
    assert set(re.findall(r"`(\w+)`", first_column)) == keys
