"""Small models in which every weight and statistic matters."""

import numpy as np

from mpsoftmax.face.trunks.architectures import TrunkSpec
from mpsoftmax.face.trunks.model import Model, random_model


def trained_looking(name="small", embedding_size=16, image_size=(24, 17), seed=0):
    spec = TrunkSpec(name, embedding_size, image_size)
    generator = np.random.default_rng(seed)
    weights = {}
    for key, weight in random_model(spec, seed).weights.items():
        if weight.ndim == 1:
            weight = weight + generator.uniform(-0.2, 0.2, weight.shape)
        else:  # Statistics near 1 suit a layer that keeps its input's scale.
            weight = weight / (weight.std() * np.sqrt(weight[0].size))
        weights[key] = weight.astype(np.float32)
    return Model(spec, weights)


def pixels_for(model, rows=3, seed=0):
    shape = (rows, 3, *model.spec.image_size)
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / np.abs(expected).max()
