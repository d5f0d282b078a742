import numpy as np

from mpsoftmax.face.cleaning import people
from mpsoftmax.face.verification.batches import normalised


def test_a_cosine_leaves_its_own_image_out():
    units = normalised(np.random.default_rng(0).normal(size=(7, 5)))
    good = np.arange(7) % 3 > 0
    expected = [
        u @ normalised(units[good & (np.arange(7) != i)].sum(0)) for i, u in enumerate(units)
    ]
    np.testing.assert_allclose(people.against_the_others(units, good), expected, rtol=1e-12)


def test_two_right_images_are_found_among_many_wrong_ones():
    units = np.random.default_rng(0).normal(size=(12, 256))
    units[7] += 1.3 * units[4]
    cosines = people.own_cosines(normalised(units), wrong_below=0.4)
    assert np.flatnonzero(cosines >= 0.4).tolist() == [4, 7]


def test_duplicates_are_found_across_blocks(monkeypatch):
    monkeypatch.setattr(people, "_BLOCK", 6)
    units = normalised(np.random.default_rng(0).normal(size=(11, 64)))
    units[[5, 10]], units[8] = units[1], units[7]
    assert [found[:2] for found in people.duplicates(units, 0.99)] == [(5, 1), (8, 7), (10, 1)]
