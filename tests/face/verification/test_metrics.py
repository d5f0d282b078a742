from fractions import Fraction

import numpy as np
import pytest

from mpsoftmax.face.verification import metrics
from mpsoftmax.face.verification.rates import Rates


def sample(count, seed, matches):
    """Rounding makes ties, and puts distances exactly on thresholds."""
    generator = np.random.default_rng(seed)
    same = generator.permutation(count) < matches
    return np.round(generator.normal(np.where(same, 1.0, 1.8), 0.4).clip(0, 4), 1), same


@pytest.mark.parametrize("count", [10, 38, 200])
def test_ten_folds_of_a_balanced_list_match_a_plain_loop(count):
    distances, same = sample(count, seed=count, matches=count // 2)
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


@pytest.mark.parametrize("matches", [60, 199, 370])
def test_both_kinds_weigh_the_same_in_an_unbalanced_list(matches):
    distances, same = sample(400, seed=1, matches=matches)
    order = metrics.fold_order(same)
    distances, same = distances[order], same[order]

    def score(threshold, pairs):
        right = (distances < threshold) == same
        kinds = (right[pairs & same], right[pairs & ~same])
        return sum(Fraction(int(kind.sum()), len(kind)) for kind in kinds) / 2

    accuracies, thresholds = metrics.fold_accuracies(distances, same)
    for fold in range(10):
        held_out = np.arange(400) // 40 == fold
        best = max(metrics.THRESHOLDS, key=lambda t, rest=~held_out: score(t, rest))
        assert thresholds[fold] == best
        assert accuracies[fold] == pytest.approx(float(score(best, held_out)), rel=1e-12)


@pytest.mark.parametrize("matches", [2, 7, 50, 995])
def test_a_rare_kind_does_not_flatter_a_useless_model(matches):
    same = np.random.default_rng(0).permutation(1000) < matches
    assert metrics.fold_accuracies(np.ones(1000), same)[0].mean() == 0.5


def test_tar_and_balanced_accuracy_match_a_search_over_thresholds():
    distances, same = sample(300, seed=0, matches=120)
    points = [
        ((distances[~same] < t).mean(), (distances[same] < t).mean())
        for t in np.arange(-0.05, 4.1, 0.1)
    ]
    for far in (0, 0.001, 0.02, 0.3, 1):
        assert metrics.tar_at_far(distances, same, far) == max(t for f, t in points if f <= far)
    best = max((tar + 1 - far) / 2 for far, tar in points)
    assert Rates.of_pairs(1 - distances / 2, same).balanced_accuracy() == pytest.approx(
        best, rel=1e-12
    )


def test_a_model_that_gives_one_embedding_scores_chance():
    same = np.arange(20) < 3
    assert Rates.of_pairs(np.ones(20), same).balanced_accuracy() == 0.5
    assert metrics.tar_at_far(np.zeros(20), same, 0.1) == 0
