import numpy as np
import pytest

from mpsoftmax.face.trunks.gluon_inference import frozen_embed
from mpsoftmax.gluon.compat import mx
from tests.face.trunks.samples import relative_error

nn = mx.gluon.nn


@pytest.mark.parametrize("slopes", [16, 1])
def test_prelu_on_maps_is_replaced_and_gives_the_same(slopes, monkeypatch):
    generator = np.random.default_rng(0)
    block = nn.HybridSequential()
    block.add(nn.Conv2D(16, 1, use_bias=False, in_channels=3), nn.PReLU(in_channels=slopes))
    block.add(nn.GlobalAvgPool2D(), nn.Flatten(), nn.PReLU(in_channels=16))
    block.initialize()
    weights = []
    for parameter in block.collect_params().values():
        weights.append(generator.normal(size=parameter.shape))
        parameter.set_data(mx.nd.array(weights[-1]))
    graphs, load = [], mx.sym.load_json
    monkeypatch.setattr(mx.sym, "load_json", lambda text: graphs.append(text) or load(text))

    embed = frozen_embed(block, (6, 4), mx.cpu())
    assert graphs[0].count("LeakyReLU") == 1
    for rows in (3, 3, 1):
        pixels = generator.integers(0, 256, (rows, 3, 6, 4), np.uint8)
        maps = np.einsum("nchw,oc->nhwo", pixels, weights[0][..., 0, 0])
        means = np.where(maps > 0, maps, maps * weights[1]).mean(axis=(1, 2))
        assert relative_error(embed(pixels), np.where(means > 0, means, means * weights[2])) < 1e-5
