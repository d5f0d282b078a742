import numpy as np
import pytest

from mpsoftmax.face.verification import metrics


def sample(count, seed):
    """Rounding makes ties, and puts distances exactly on thresholds."""
    generator = np.random.default_rng(seed)
    same = generator.random(count) < 0.4
    return np.round(generator.normal(np.where(same, 1.0, 1.8), 0.4).clip(0, 4), 1), same


@pytest.mark.parametrize("count", [10, 37, 200])
def test_ten_folds_match_a_plain_loop(count):
    distances, same = sample(count, seed=count)
    accuracies, thresholds = metrics.fold_accuracies(distances, same)
    start = 0
    for fold in range(10):
        held_out = np.zeros(count, bool)
        held_out[start : start + count // 10 + (fold < count % 10)] = True
        start += held_out.sum()
        best = max(
            np.arange(0, 4, 0.01),
            key=lambda t, rest=~held_out: ((distances < t) == same)[rest].sum(),
        )
        assert thresholds[fold] == best
        assert accuracies[fold] == ((distances < best) == same)[held_out].mean()


def test_tar_and_balanced_accuracy_match_a_search_over_thresholds():
    distances, same = sample(300, seed=0)
    points = [
        ((distances[~same] < t).mean(), (distances[same] < t).mean())
        for t in np.arange(-0.05, 4.1, 0.1)
    ]
    for far in (0, 0.001, 0.02, 0.3, 1):
        assert metrics.tar_at_far(distances, same, far) == max(t for f, t in points if f <= far)
    best = max((tar + 1 - far) / 2 for far, tar in points)
    assert metrics.balanced_accuracy(distances, same) == pytest.approx(best, rel=1e-12)


def test_a_model_that_gives_one_embedding_scores_chance():
    same = np.arange(20) < 3
    assert metrics.balanced_accuracy(np.zeros(20), same) == 0.5
    assert metrics.tar_at_far(np.zeros(20), same, 0.1) == 0
