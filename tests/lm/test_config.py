import argparse

import pytest

from mpsoftmax.lm.config import LMConfig
from mpsoftmax.run import settings


@pytest.mark.parametrize(
    ("step", "perplexities", "rate"),
    [
        (0, [], 20),
        (50, [200, 150], 20),
        (50, [200, 150, 150], 5),
        (50, [200, 150, 160, 155, 140], 1.25),
        (70, [200, 150], 2),
        (70, [200, 150, 160, 155], 1.25),
        (90, [200, 150], 0.2),
        (50, [200, 201, 202, 203, 204, 205], None),
    ],
)
def test_the_medium_rate_falls_at_stalls_and_at_milestones(step, perplexities, rate):
    config = settings.load(LMConfig, settings.find_config("ptb_medium"), argparse.Namespace())
    assert (config.layers, config.width, config.dropout, config.epochs) == (2, 650, 0.5, 40)
    assert config.annealed_rate(step, 100, perplexities) == pytest.approx(rate)
