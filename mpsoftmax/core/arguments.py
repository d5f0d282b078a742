"""A head's constructor arguments as attributes. Four of them may be assigned between steps."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from mpsoftmax.core.options import Options

ASSIGNABLE = ("margin", "sample_rate", "label_smoothing", "gradient_samples")


class Argument:
    """Reads `source` from the head's options, or else from the head itself."""

    def __init__(self, source: str | None = None) -> None:
        self._source = source

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, head: Any, owner: type | None = None) -> Any:
        if head is None:
            return self
        source = self._source or self._name
        return getattr(head if source.startswith("_") else head._options, source)

    def __set__(self, head: Any, value: Any) -> None:
        if self._name not in ASSIGNABLE:
            raise AttributeError(
                f"a head's {self._name} is fixed when it is made: only "
                f"{', '.join(ASSIGNABLE)} can be assigned"
            )
        old, new = head._options, replace(head._options, **{self._name: value})
        if (old.unit_weights, old.margin_state) != (new.unit_weights, new.margin_state):
            raise ValueError(
                f"margin={old.margin} cannot become {new.margin}, since the head would have to "
                "store other values: make a new head, and load this one's weights into it"
            )
        head._assign(new)


class HeadArguments:
    """The arguments that both heads have."""

    num_classes = Argument()
    margin = Argument()
    normalize_embeddings = Argument()
    sample_rate = Argument()
    gradient_samples = Argument()
    ignore_index = Argument()
    label_smoothing = Argument()
    sub_centers = Argument()
    interclass_threshold = Argument()
    softcap = Argument()
    compute_dtype = Argument()
    memory_budget = Argument()
    seed = Argument()

    def _assign(self, options: Options) -> None:
        raise NotImplementedError
