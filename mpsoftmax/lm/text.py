"""Turns tokens into numbers and batches. Gluon's runs get the same ones from gluonnlp."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpsoftmax.lm.corpus import END, UNKNOWN

PADDING = -1  # A target that the head ignores.


class Vocabulary:
    """`<unk>`, `<eos>`, then the words by falling count, and alphabetically on a tie."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)

    @classmethod
    def build(cls, tokens: list[str], max_words: int, min_count: int) -> "Vocabulary":
        counts = Counter(tokens)
        kept = [word for word in counts.keys() - {UNKNOWN, END} if counts[word] >= min_count]
        kept.sort(key=lambda word: (-counts[word], word))
        return cls([UNKNOWN, END, *kept][:max_words])

    def columns(self, tokens: list[str], count: int) -> np.ndarray:
        """The tokens' numbers, cut into `count` equal columns."""
        numbers = {word: number for number, word in enumerate(self.words)}
        return np.array([numbers.get(token, 0) for token in tokens], np.int64).reshape(count, -1).T


class Split:
    """A text as (time, streams) int64 arrays. Every token is a target exactly once."""

    def __init__(self, tokens: list[str], vocabulary: Vocabulary, streams: int, bptt: int) -> None:
        flat = vocabulary.columns(tokens + [END] * (-len(tokens) % streams), streams).T.flatten()
        self.tokens = len(tokens)
        self.counts = np.bincount(flat[: self.tokens], minlength=len(vocabulary.words))
        # The text ends with <eos>, so that is also what its first word is predicted from.
        inputs = np.roll(flat, 1)
        flat[self.tokens :] = PADDING
        self.inputs, self.targets = (a.reshape(streams, -1).T.copy() for a in (inputs, flat))
        self.batches = [
            TokenBatch(self, slice(t, t + bptt)) for t in range(0, len(self.inputs), bptt)
        ]


class TokenBatch(NamedTuple):
    """A stretch of every stream. The LSTM's state goes on from the stretch before."""

    split: Split
    times: slice

    @property
    def tokens(self) -> int:
        return int(np.count_nonzero(self.split.targets[self.times] != PADDING))


def unigram_perplexity(train: Split, scored: Split) -> float:
    """Of the model that knows only each word's count. An unseen `<unk>` counts as seen once."""
    counts = np.maximum(train.counts, 1)
    return math.exp(-scored.counts @ np.log(counts / counts.sum()) / scored.tokens)
