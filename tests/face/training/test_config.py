import argparse

import pytest

from mpsoftmax import ArcFace, CosFace, CurricularFace, MagFace
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.run import settings


@pytest.mark.parametrize(
    ("name", "margin", "sample_rate", "last_rate"),
    [
        ("casia_webface", ArcFace(0.5, 64), 1, 0.001),
        ("ms1mv3", ArcFace(0.5, 64), 1, 0.0001),
        ("glint360k", CosFace(0.4, 64), 1, 0.0001),
        ("webface42m", CosFace(0.4, 64), 0.2, 0.0001),
        ("webface42m_vit", CosFace(0.4, 64), 0.3, 0.001 / 900),
    ],
)
def test_the_published_configs_load(name, margin, sample_rate, last_rate):
    config = settings.load(FaceConfig, settings.find_config(name), argparse.Namespace())
    assert config.make_margin() == margin and config.sample_rate == sample_rate
    assert config.learning_rate(999, 1000) == pytest.approx(last_rate)


def test_the_numbers_reach_their_margin():
    def margin(**keys):
        return FaceConfig(steps=1, scale=30, **keys).make_margin()

    assert margin(loss="curricularface", margin=(0.3,)) == CurricularFace(0.3, 30)
    assert margin(loss="magface") == MagFace(scale=30)
    keys = {"margin": (0.2, 0.4), "magface_lengths": (5, 50), "magface_regularizer": 0}
    assert margin(loss="magface", **keys) == MagFace((5, 50), (0.2, 0.4), 0, 30)
