"""The recipe: the same in both frameworks, and in every process of a run."""

import math
import zlib
from collections.abc import Generator
from pathlib import Path
from typing import Any

from mpsoftmax.lm import model
from mpsoftmax.lm.config import LMConfig, count_stalls
from mpsoftmax.lm.corpus import read_corpus
from mpsoftmax.lm.text import Split, TokenBatch, Vocabulary, unigram_perplexity
from mpsoftmax.run import folder
from mpsoftmax.run.devices import Devices
from mpsoftmax.run.job import Plan, Scores

_SCORE = "perplexity/valid"
_LARGEST_LOSS = 700  # A little more, and the perplexity overflows.


class LMJob:
    """With `stored`, a model folder, it takes that model's shape, words and weights."""

    def __init__(self, config: LMConfig, devices: Devices, stored: Path | None = None) -> None:
        if config.batch_size < devices.total:
            raise ValueError(
                f"batch_size is {config.batch_size}, but each of the {devices.total} devices "
                "needs a stream of text"
            )
        corpus = read_corpus(config.data)
        if config.batch_size > len(corpus["train"]):
            raise ValueError(
                f"batch_size is {config.batch_size}, but the train split has only "
                f"{len(corpus['train'])} tokens"
            )
        vocabulary_type, learner_type = _framework_parts(devices.framework)
        if stored is None:
            words = vocabulary_type.build(corpus["train"], config.max_words, config.min_count).words
            spec = model.Spec(config.layers, config.width, config.tied, words)
        else:
            spec = model.read_spec(stored)
        self.config, self._devices = config, devices
        self._splits = {
            name: Split(tokens, vocabulary_type(spec.words), config.batch_size, config.bptt)
            for name, tokens in corpus.items()
        }
        self.learner = learner_type(spec, config, devices)
        if stored is None:
            model.randomize(self.learner, config.seed)
        else:
            model.load(self.learner, stored, devices.team)
        self.plan = self._plan(spec)

    def _plan(self, spec: model.Spec) -> Plan:
        config, train = self.config, self._splits["train"]
        steps_per_epoch = len(train.batches) / config.accumulate
        sizes = ("layers", "width", "tied", "bptt")
        return Plan(
            description=f"an LSTM of {spec.layers} × {spec.width} on {train.tokens:,} tokens of "
            f"{len(spec.words):,} words",
            steps=config.total_steps(len(train.batches)),
            steps_per_epoch=steps_per_epoch,
            evaluate_every=config.validate_every or math.ceil(steps_per_epoch),
            unit="tokens",
            units_per_step=round(train.tokens / steps_per_epoch),
            score="perplexity",
            higher_is_better=False,
            evaluates_untrained=False,
            validation_checksum=zlib.crc32(self._splits["valid"].targets.tobytes()),
            fixed={name: getattr(config, name) for name in sizes}
            | {
                "tokens": train.tokens,
                "words": len(spec.words),
                "checksum of the words": zlib.crc32(" ".join(spec.words).encode()),
            },
        )

    def batches(self, start: int) -> Generator[list[TokenBatch], None, None]:
        batches, passes = self._splits["train"].batches, self.config.accumulate
        for step in range(start, self.plan.steps):
            yield [batches[n % len(batches)] for n in range(step * passes, (step + 1) * passes)]

    def learning_rate(self, step: int, history: list[Scores]) -> float | None:
        *earlier, present = map(_perplexities, history)
        stalls = sum(map(count_stalls, earlier))
        return self.config.annealed_rate(step, self.plan.steps, present, stalls)

    def evaluate(self) -> dict[str, float]:
        return {_SCORE: self._perplexity("valid")}

    def save_trunk(self, directory: Path) -> None:
        model.save_trunk(self.learner, directory, self._devices.team)

    def finish(self, output: Path, scores: Scores, best_step: int | None) -> dict[str, Any]:
        model.load(self.learner, output / folder.BEST, self._devices.team)
        return self.report(min(_perplexities(scores)))

    def report(self, valid: float | None = None) -> dict[str, Any]:
        """The present weights' perplexities, beside the unigram model's."""
        train, test = self._splits["train"], self._splits["test"]
        return {
            "valid_perplexity": valid or self._perplexity("valid"),
            "test_perplexity": self._perplexity("test"),
            "unigram_perplexity": unigram_perplexity(train, test),
            "test_unknown_share": float(test.counts[0] / test.tokens),
            "tokens": train.tokens,
            "words": len(train.counts),
            "precision": self.learner.precision,
            "compute_dtype": self.learner.head.compute_dtype or self.learner.precision,
        }

    def _perplexity(self, name: str) -> float:
        split = self._splits[name]
        total = sum(self._devices.team.allgather(self.learner.summed_loss(split)))
        loss = total / split.tokens
        if not loss < _LARGEST_LOSS:
            raise FloatingPointError(
                f"the model has diverged: its loss on the {name} split is {loss:.3g}; "
                "train with a lower lr or clip_norm"
            )
        return math.exp(loss)


def _perplexities(scores: Scores) -> list[float]:
    return [score[_SCORE] for score in scores.values()]


def _framework_parts(framework: str) -> tuple[type[Vocabulary], Any]:
    if framework == "gluon":
        from mpsoftmax.lm import gluon

        return gluon.GluonVocabulary, gluon.Learner
    from mpsoftmax.lm import torch

    return Vocabulary, torch.Learner
