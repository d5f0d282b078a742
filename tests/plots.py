"""Rendering `curves.png` takes most of a tiny run's time, so tests of other things leave it out.

The figure is still built. tests/run/test_metrics.py and the jobs that start as programs render it.
"""

from pathlib import Path

import pytest
from matplotlib.figure import Figure


def save_blank(figure, file, **options):
    Path(file).touch()


@pytest.fixture(autouse=True)
def blank_plots(monkeypatch):
    monkeypatch.setattr(Figure, "savefig", save_blank)
