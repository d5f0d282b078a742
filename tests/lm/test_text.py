import numpy as np
import pytest

from mpsoftmax.lm.text import PADDING, Split, Vocabulary, unigram_perplexity

TOKENS = ["b", "a", "c", "<eos>", "c", "<unk>", "b", "d", "c", "<eos>"]


@pytest.mark.parametrize(
    ("max_words", "min_count", "words"), [(99, 1, "cbad"), (5, 1, "cba"), (99, 2, "cb"), (9, 9, "")]
)
def test_words_are_ordered_by_count_then_alphabet(max_words, min_count, words):
    assert Vocabulary.build(TOKENS, max_words, min_count).words == ["<unk>", "<eos>", *words]


@pytest.mark.parametrize("streams", [1, 2, 3, 7, 16])
def test_every_token_is_predicted_once_from_the_one_before(streams):
    split = Split(TOKENS, Vocabulary(["<unk>", "<eos>", "c", "b", "a"]), streams, bptt=3)
    inputs, targets = (
        np.concatenate([array[batch.times] for batch in split.batches]).T.ravel()
        for array in (split.inputs, split.targets)
    )
    numbers = [3, 4, 2, 1, 2, 0, 3, 0, 2, 1]  # The unknown word d is <unk>.
    assert targets.tolist() == numbers + [PADDING] * (len(targets) - 10)
    assert inputs[:10].tolist() == [1, *numbers[:-1]]


def test_the_unigram_model_gives_an_unseen_word_one_count():
    vocabulary = Vocabulary(["<unk>", "<eos>", "a"])
    train = Split(["a", "a", "a", "<eos>"], vocabulary, 3, 2)
    scored = Split(["a", "new", "<eos>"], vocabulary, 2, 2)
    assert unigram_perplexity(train, scored) == pytest.approx((3 / 5 * 1 / 5 * 1 / 5) ** (-1 / 3))
