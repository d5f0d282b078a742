"""The docs' plots, of `benchmarks.head` and `benchmarks.places`."""

from pathlib import Path

from matplotlib.figure import Figure

SHOWN = (
    "InsightFace fp16",
    "torch.compile",
    "mpsoftmax, memory_budget=0",
    "mpsoftmax",
    "three bare products",
)


def plot_steps(card: str, rows: list[dict], path: Path) -> None:
    rows = [row for name in SHOWN for row in rows if row["head"] == name]
    figure = Figure(figsize=(9, 2.7), layout="constrained")
    panels = {"ms": "Milliseconds a step", "peak_gib": "Peak GiB, with weights and momentum"}
    for axes, (key, title) in zip(figure.subplots(1, 2, sharey=True), panels.items()):
        shown = [row for row in rows if key == "ms" or "errors" in row]
        colours = ["#1668c7" if "mpsoftmax" in row["head"] else "#a5abb3" for row in shown]
        bars = axes.barh([row["head"] for row in shown], [row[key] for row in shown], color=colours)
        axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.set_title(title, loc="left", fontsize=10)
        axes.set_xticks([])
        axes.margins(x=0.12)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    axes.invert_yaxis()
    first = rows[0]
    figure.suptitle(f"ArcFace head, {first['classes']:,} classes, batch {first['batch']}, {card}")
    figure.savefig(path, dpi=130)


def plot_accuracy(title: str, rows: list[dict], path: Path) -> None:
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    for row in rows:
        axes.plot(row["seconds"], row["accuracies"], marker=".", label=row["head"])
    axes.set(title=title, xlabel="Seconds of training", ylabel="Top-1 accuracy")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=130)
