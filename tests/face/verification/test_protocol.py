import numpy as np
import pytest
from PIL import Image

from mpsoftmax.face.verification.metrics import fold_order
from mpsoftmax.face.verification.pairs import read_pairs
from mpsoftmax.face.verification.protocol import Report, verify


def left_half(pixels):
    return pixels[..., :12].reshape(len(pixels), -1) - 100.0


def test_each_image_is_embedded_once_with_its_mirror_image(pair_file):
    pairs, batches = read_pairs(pair_file), []

    def embed(pixels):
        batches.append(len(pixels))
        return left_half(pixels)

    def unit(index):
        pixels = np.asarray(Image.open(pairs.names[index])).transpose(2, 0, 1)[None]
        total = left_half(pixels) + left_half(pixels[..., ::-1])
        return total / np.linalg.norm(total)

    report = verify(embed, pairs, (24, 24), batch_size=5)
    assert batches == [5, 5, 5, 5, 2, 2]
    expected = [np.sum((unit(first) - unit(second)) ** 2) for first, second in pairs.indices]
    np.testing.assert_allclose(report.distances, expected, rtol=1e-12)


def test_the_summary_counts_a_wrong_pair_in_its_fold():
    same = np.arange(20) % 2 == 0
    distances = np.where(same, 0.505, 2.0)
    distances[0] = 3
    assert Report(distances, same).summary([0.5]) == {
        "accuracy": pytest.approx(0.95),
        "accuracy_std": pytest.approx(0.15),
        "threshold": 0.51,
        "tar_at_far": {"0.5": 0.9},
        "cosine_at_far": {"0.5": pytest.approx(0.374, abs=1e-3)},
        "tar_at_cosine": {"0.5": 0.9},
        "too_few_pairs": ["0.5"],
        "pairs": 20,
        "same_pairs": 10,
    }


def test_pairs_of_one_kind_have_no_tar():
    assert Report(np.ones(10), np.ones(10, bool)).summary([0.1])["tar_at_far"] == {"0.1": None}


def test_embeddings_that_are_not_finite_are_an_error(pair_file):
    with pytest.raises(ValueError, match="not finite"):
        verify(lambda pixels: left_half(pixels) * np.nan, read_pairs(pair_file), (24, 24))


def test_a_damaged_image_is_named(pair_file, faces):
    (faces / "Bo_Ek" / "Bo_Ek_0002.jpg").write_bytes(b"text")
    with pytest.raises(ValueError, match=r"cannot read .*Bo_Ek_0002\.jpg"):
        verify(left_half, read_pairs(pair_file), (24, 24))


@pytest.mark.parametrize(("matches", "others"), [(500, 500), (13, 24), (10, 95)])
def test_pairs_sorted_by_kind_are_dealt_out_to_the_folds(matches, others):
    same = np.arange(matches + others) < matches
    distances = np.random.default_rng(0).normal(np.where(same, 1.0, 1.1), 0.4)
    fold_of, scores = np.arange(len(same)) % 10, []
    correct = (distances < np.arange(0, 4, 0.01)[:, None]) == same

    def balanced(pairs):
        return (correct[:, pairs & same].mean(1) + correct[:, pairs & ~same].mean(1)) / 2

    for fold in range(10):
        assert len(set(same[fold_of == fold])) == 2
        best = balanced(fold_of != fold).round(12).argmax()
        scores.append(balanced(fold_of == fold)[best])
    assert Report(distances, same).accuracy == pytest.approx(np.mean(scores), rel=1e-12)


def test_folds_that_hold_both_kinds_keep_their_order():
    same = np.arange(6000) // 300 % 2 == 0  # As in LFW's pairs.txt.
    np.testing.assert_array_equal(fold_order(same), np.arange(6000))
