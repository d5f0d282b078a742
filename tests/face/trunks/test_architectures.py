import zlib

import numpy as np
import pytest

from mpsoftmax.face.trunks.architectures import TrunkSpec
from mpsoftmax.face.trunks.model import Model, random_model


@pytest.mark.parametrize(
    ("name", "numbers", "digest"),
    [  # Read from the state dicts of arcface_torch's backbones, less num_batches_tracked.
        ("iresnet18", 24_040_320, 0x540BC37D),
        ("iresnet34", 34_165_184, 0xA64720F7),
        ("iresnet50", 43_628_992, 0x440CE4F9),
        ("iresnet100", 65_225_792, 0x4E467829),
        ("iresnet200", 118_969_984, 0x35A2BA21),
        ("mobilefacenet", 2_083_328, 0x9DDB883E),
        ("mobilefacenet_large", 6_367_616, 0x2E2D6CF5),
        ("vit_t", 19_139_328, 0xAE49BB57),
        ("vit_s", 76_025_344, 0x805A31C0),
        ("vit_b", 113_835_520, 0x536699AA),
        ("vit_l", 255_686_912, 0xB46E6C55),
    ],
)
def test_names_and_shapes_are_those_of_arcface_torch(name, numbers, digest):
    shapes = TrunkSpec(name).shapes()
    assert sum(np.prod(shape) for shape in shapes.values()) == numbers
    assert zlib.crc32(repr(sorted(shapes.items())).encode()) == digest


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("r51",), "unknown trunk 'r51'.*iresnet50"),
        (("small", 0), "embedding size 0"),
        (("small", 12.5), "embedding size 12.5"),
        (("small", 10**9), "embedding size 1000000000"),
        (("small", 8, (7, 112)), r"image size \(7, 112\)"),
        (("small", 8, (112, 112, 3)), r"image size \(112, 112, 3\)"),
    ],
)
def test_a_bad_spec_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        TrunkSpec(*arguments)


def test_initial_weights_follow_the_seed():
    spec = TrunkSpec("small", 8, [16, 16])
    first, again, other = (random_model(spec, seed).weights for seed in (1, 1, 2))
    assert all(np.array_equal(first[name], again[name]) for name in first)
    assert not np.array_equal(first["fc.weight"], other["fc.weight"])


def test_iresnet_starts_as_published():
    weights = random_model(TrunkSpec("iresnet18", 8, (16, 16)), 0).weights
    assert weights["layer2.0.conv2.weight"].std() == pytest.approx(0.1, rel=0.02)
    starts = {"prelu.weight": 0.25, "bn1.weight": 1, "bn1.bias": 0, "bn1.running_var": 1}
    assert {name: set(weights[name]) for name in starts} == {k: {v} for k, v in starts.items()}


def test_weights_that_do_not_fit_are_named():
    model = random_model(TrunkSpec("small", 8, (16, 16)), 0)
    with pytest.raises(ValueError, match="has no place for the weight 'extra'"):
        Model(model.spec, model.weights | {"extra": np.zeros(1, np.float32)})
    with pytest.raises(ValueError, match=r"fc.weight is float32 \(8, 256\).*\(8, 384\)"):
        Model(TrunkSpec("small", 8, (16, 24)), model.weights)
