import doctest
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import mpsoftmax
import mpsoftmax.torch
from mpsoftmax.gluon.compat import mx
from tests.pages import DOCS, FENCED, python_blocks
from tests.reference import assert_close, dense_logits

ROOT = Path(__file__).parents[1]
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted((ROOT / "mpsoftmax").rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


def python_of(page, section=None):
    code = "\n".join(python_blocks(page, section))
    assert code
    return code


def prose_of(path):
    return FENCED.sub("", path.read_text("utf-8"))


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)$", prose_of(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    ("page", "section"),
    [
        ("architecture.md", None),
        ("gluon.md", "A training loop"),
        ("gluon.md", "Optimizers"),
        ("pytorch.md", None),
        ("saving.md", None),
    ],
)
def test_the_examples_run(page, section, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # What torchrun gives a single rank. Port 0 is any free one.
    launch = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_PORT": 0}
    for name, value in {**launch, "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, str(value))
    mx.random.seed(0)
    torch.manual_seed(0)
    exec(compile(python_of(page, section), page, "exec"), {})


def test_the_losses_page_computes_what_it_says():
    names, losses = {}, []
    for _, code in FENCED.findall((DOCS / "losses.md").read_text("utf-8").split("## Several")[0]):
        torch.manual_seed(0)
        exec(code, names)
        losses.append(names.get("loss"))
    *_, per_class, elastic, focal, z_loss, _ = losses
    x, y = names["x"].detach().double(), names["labels"]
    logits = dense_logits(x, y, names["head"].weight.double(), margin=mpsoftmax.ArcFace())[0]

    def with_margins(margins):
        angles = (logits / 64).acos() + margins[:, None] * functional.one_hot(y, 1000)
        return functional.cross_entropy(64 * angles.cos(), y)

    plain = functional.cross_entropy(logits, y, reduction="none")
    torch.manual_seed(0)
    assert_close(elastic, with_margins(0.5 + 0.05 * torch.randn(32)))
    assert_close(per_class, with_margins(names["margins"][y]))
    assert_close(focal, ((1 - (-plain).exp()) ** 2 * plain).mean())
    assert_close(z_loss, (plain + 1e-4 * logits.logsumexp(1) ** 2).mean())
    assert names["accuracy"] == (logits.argmax(1) == y).float().mean()


def test_the_mpi_example_runs():
    # In a process of its own, since MPI cannot be shut down and started again.
    code = python_of("gluon.md", "Several machines")
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_docstrings_examples(module):
    result = doctest.testmod(importlib.import_module(module))
    assert result.attempted and not result.failed


@pytest.mark.parametrize("package", [mpsoftmax, mpsoftmax.torch], ids=lambda p: p.__name__)
def test_the_reference_has_every_name_and_argument(package):
    words = set(re.findall(r"\w+", (DOCS / "reference.md").read_text("utf-8")))
    for name in package.__all__:
        assert {name, *inspect.signature(getattr(package, name)).parameters} <= words


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md")]), ids=lambda page: page.name
)
def test_the_links_resolve(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose_of(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link
