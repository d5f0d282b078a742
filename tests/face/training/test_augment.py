import numpy as np

from mpsoftmax.face.training.augment import flip, jitter


def test_flip_mirrors_about_half_of_the_images():
    image = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    results = [flip(image, np.random.default_rng(seed)).tolist() for seed in range(200)]
    mirrored = results.count(np.fliplr(image).tolist())
    assert 70 < mirrored < 130 and results.count(image.tolist()) == 200 - mirrored


def test_jitter_keeps_the_middle_near_the_middle_and_brings_in_no_black():
    image = np.full((40, 30, 3), 100, np.uint8)
    image[18:22, 13:17] = 200
    centres = []
    for seed in range(100):
        result = jitter(image, np.random.default_rng(seed))
        assert result.shape == image.shape and result.dtype == np.uint8 and result.min() >= 59
        centres.append(np.argwhere(result[..., 0] > result.min() + 40).mean(axis=0))
    offsets = np.array(centres) - (19.5, 14.5)
    assert np.abs(offsets).max() < 3.5 and np.abs(offsets.mean(axis=0)).max() < 0.4
    assert offsets.std(axis=0).min() > 0.5
