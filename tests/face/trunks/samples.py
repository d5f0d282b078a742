"""Small models in which every weight and statistic matters."""

import numpy as np

from mpsoftmax.face.trunks.architectures import TrunkSpec
from mpsoftmax.face.trunks.model import Model, random_model
from mpsoftmax.gluon.compat import mx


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


def write_symbol(folder):
    """A training checkpoint as InsightFace's MXNet code saves it, for 16 × 20 images."""
    x = (mx.sym.var("data", shape=(0, 3, 16, 20)) - 127.5) * 0.0078125
    x = mx.sym.Convolution(x, num_filter=4, kernel=(3, 3), stride=(2, 2), name="conv")
    x = mx.sym.LeakyReLU(x, act_type="prelu", name="act")
    x = mx.sym.BatchNorm(mx.sym.FullyConnected(x, num_hidden=6, name="dense"), name="fc1")
    head = mx.sym.FullyConnected(x, num_hidden=5, name="fc7")
    generator = np.random.default_rng(0)
    shapes, _, statistics = head.infer_shape(data=(1, 3, 16, 20))
    weights = {
        name: mx.nd.array(generator.normal(0, 0.3, shape))
        for name, shape in zip(head.list_arguments()[1:], shapes[1:])
    }
    running = {
        name: mx.nd.array(generator.uniform(0.5, 1, shape))
        for name, shape in zip(head.list_auxiliary_states(), statistics)
    }
    folder.mkdir(exist_ok=True)
    mx.model.save_checkpoint(str(folder / "model"), 0, mx.sym.SoftmaxOutput(head), weights, running)
    return folder / "model-symbol.json"
