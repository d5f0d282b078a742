"""Draws the ROC."""

from pathlib import Path

import numpy as np

from mpsoftmax.face.verification.metrics import roc, roc_corners
from mpsoftmax.face.verification.protocol import Report
from mpsoftmax.face.verification.rates import Rates
from mpsoftmax.run.files import replacing


def check_drawable(same: np.ndarray, path: Path) -> None:
    """Raises what `draw_roc` would, before the images are embedded."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"cannot draw into {path}: name a .png, .svg or .pdf file")
    path.parent.mkdir(parents=True, exist_ok=True)
    roc(np.zeros(len(same)), same)


def draw_roc(report: Report, title: str, path: Path) -> None:
    draw_curve(report.distances, report.same, f"{title}\naccuracy {report.accuracy:.4f}", path)


def draw_curve(distances: np.ndarray, same: np.ndarray, title: str, path: Path) -> None:
    _draw(*roc_corners(*roc(distances, same), same), np.count_nonzero(~same), title, path)


def draw_rates(rates: Rates, title: str, path: Path) -> None:
    curve = rates.curve()
    fars, tars = curve[:, np.diff(curve, prepend=2).any(0)][:, ::-1]
    _draw(fars, tars, rates.pairs[0], title, path)


def _draw(fars: np.ndarray, tars: np.ndarray, different: int, title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # It is slow to import.

    # A logarithmic axis has no zero: start below the rate of one false accept.
    lowest = 0.5 / different
    figure = Figure(figsize=(6, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.step(fars.clip(min=lowest), tars, where="post")
    axes.set(xscale="log", xlim=(lowest, 1), xlabel="False accept rate", ylabel="True accept rate")
    axes.set_ylim(bottom=max(tars[fars == 0].max() - 0.02, 0), top=1.002)
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    with replacing(path) as partial:
        figure.savefig(partial, dpi=150, format=path.suffix[1:].lower())
