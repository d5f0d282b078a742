"""The language model's config keys."""

from dataclasses import dataclass, field
from typing import Any

from mpsoftmax.run.config import RunConfig
from mpsoftmax.run.settings import setting

MAX_WORDS = 2**24  # gluonnlp's batches hold the words' numbers as float32.


def _shared(name: str, default: Any, **rules: Any) -> Any:
    """A key of every job, with a default that suits this one."""
    return field(default=default, metadata=RunConfig.__dataclass_fields__[name].metadata | rules)


def count_stalls(perplexities: list[float]) -> int:
    """How many were no better than the best before them."""
    best, stalls = float("inf"), 0
    for perplexity in perplexities:
        stalls += not perplexity < best
        best = min(best, perplexity)
    return stalls


@dataclass(frozen=True)
class LMConfig(RunConfig):
    batch_size: int = _shared("batch_size", 64, help="streams of text, over all devices")
    lr: float = _shared("lr", 20.0)
    momentum: float = _shared("momentum", 0.0)
    weight_decay: float = _shared("weight_decay", 0.0)
    clip_norm: float | None = _shared("clip_norm", 0.25, help="bound on the mean gradient's norm")

    data: str | None = setting(
        None, "a folder or prefix of train, valid and test text files (default: Penn Treebank)"
    )
    max_words: int = setting(MAX_WORDS, "largest vocabulary", least=3, most=MAX_WORDS)
    min_count: int = setting(1, "rarer words become <unk>", least=1)
    bptt: int = setting(35, "tokens of each stream in a pass", least=1)

    layers: int = setting(2, "of the LSTM", least=1, most=64)
    width: int = setting(650, "of the embedding and of each layer", least=1, most=2**14)
    dropout: float = setting(0.5, "before, between and after the layers", least=0, most=0.99)
    tied: bool = setting(True, "look words up in the head's own shards")

    validate_every: int | None = setting(
        None, "steps between validating and saving (default: an epoch)", least=1
    )
    anneal: float = setting(4.0, "divides the rate each time validation stalls", least=1, most=1e3)
    max_stalls: int = setting(5, "the run ends at this many stalls", least=1, most=100)

    @property
    def cpu_will_do(self) -> bool:
        return self.data is None

    def annealed_rate(
        self, step: int, total: int, perplexities: list[float], earlier_stalls: int = 0
    ) -> float | None:
        """The schedule's rate, or less if validation has stalled. None ends the run."""
        stalls = earlier_stalls + count_stalls(perplexities)
        if stalls >= self.max_stalls:
            return None
        return min(self.learning_rate(step, total), self.lr / self.anneal**stalls)

    def head_options(self) -> dict[str, Any]:
        """The arguments that both frameworks' heads share."""
        names = ("sample_rate", "gradient_samples", "engine", "compute_dtype", "seed")
        return {name: getattr(self, name) for name in names}
