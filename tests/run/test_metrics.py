from contextlib import closing, nullcontext

import pytest
from PIL import Image

from mpsoftmax.run.metrics import Metrics


@pytest.mark.parametrize(
    ("values", "best_step", "panels"),
    [
        ({"skipped": "the loss"}, None, 2),
        # Between dollar signs, matplotlib would parse the set's name as a formula.
        ({"loss": 2.0, "lr": 0.1, "train_accuracy": 0.5, "accuracy/$^$": 0.6}, 1, 3),
    ],
)
def test_the_plot_has_a_panel_for_scores_if_there_are_any(tmp_path, values, best_step, panels):
    with closing(Metrics(tmp_path, "accuracy", 0, nullcontext)) as metrics:
        metrics.write(1, values)
        metrics.plot(best_step)
    with Image.open(tmp_path / "curves.png") as plot:
        assert plot.width == 550 * panels
