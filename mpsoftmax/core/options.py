"""The options that both heads share."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from mpsoftmax.core.checks import Classes, one_of, real_number, whole_number
from mpsoftmax.core.draws import check_gradient_samples
from mpsoftmax.core.margins import Margin, RunningState

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1}
_FLOATS = ("float64", "float32", "bfloat16", "float16")


def dtype_name(dtype: Any) -> str:
    """The plain name of a string, a NumPy type or a torch type."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


@dataclass(unsafe_hash=True)
class Options:
    """Never changed in place, since passes that are under way refer to it."""

    num_classes: int
    width: int
    margin: Margin | None = None
    bias: bool = False
    normalize_embeddings: bool = True
    sample_rate: float = 1.0
    ignore_index: int | None = None
    label_smoothing: float = 0.0
    engine: str = "auto"
    compute_dtype: Any = None  # its name, once checked
    memory_budget: int | None = None
    seed: int | None = None
    sub_centers: int = 1
    interclass_threshold: float | None = None
    softcap: float | None = None
    weight_dtype: Any = "float32"  # its name, once checked
    gradient_samples: int | None = None

    @classmethod
    def of_new_head(cls, *arguments: Any, **keywords: Any) -> Options:
        """An int8 head may turn its draws off later, but to start without them is a mistake."""
        options = cls(*arguments, **keywords)
        if options.compute_dtype == "int8" and options.gradient_samples is None:
            raise ValueError("compute_dtype='int8' needs gradient_samples")
        return options

    def __post_init__(self) -> None:
        self.num_classes = whole_number("num_classes", self.num_classes, 1)
        self.width = whole_number("the embedding width", self.width, 1)
        self.sample_rate = real_number("sample_rate", self.sample_rate, 0, 1, above=True)
        self.label_smoothing = real_number("label_smoothing", self.label_smoothing, 0, 1)
        one_of("engine", self.engine, ("auto", "native", "cuda", "triton"))
        if self.ignore_index is not None:
            self.ignore_index = whole_number("ignore_index", self.ignore_index)
        if self.compute_dtype is not None:
            self.compute_dtype = dtype_name(self.compute_dtype)
            one_of("compute_dtype", self.compute_dtype, tuple(ITEM_BYTES))
        self.weight_dtype = dtype_name(self.weight_dtype)
        one_of("weight_dtype", self.weight_dtype, ("float32", "bfloat16"))
        if self.memory_budget is not None:
            self.memory_budget = int(real_number("memory_budget", self.memory_budget, 0))
        if self.seed is not None:
            self.seed = whole_number("seed", self.seed, 0)
        self.sub_centers = whole_number("sub_centers", self.sub_centers, 1)
        one_of("sub_centers", self.sub_centers, tuple(range(1, 9)))
        if (threshold := self.interclass_threshold) is not None:
            self.interclass_threshold = real_number(
                "interclass_threshold", threshold, 0, 1, above=True
            )
        if self.softcap is not None:
            self.softcap = real_number("softcap", self.softcap, 0, above=True)
        self.gradient_samples = check_gradient_samples(self.gradient_samples)
        self._check_margin()
        self._check_combinations()
        if self.compute_dtype == "int8":
            self._check_int8()

    def _check_margin(self) -> None:
        if self.margin is not None and not isinstance(self.margin, Margin):
            raise TypeError(
                "margin must be None or an ArcFace, CosFace, CombinedMargin, AdaFace, MagFace or "
                f"CurricularFace object, not {self.margin!r}"
            )
        if self.margin is not None and self.bias:
            raise ValueError(f"a bias needs margin=None: {self.margin} works on cosines")
        if self.margin is not None and self.margin._reads_lengths and not self.normalize_embeddings:
            raise ValueError(
                f"{type(self.margin).__name__} reads embeddings' lengths: normalize_embeddings "
                "must be True"
            )

    def _check_combinations(self) -> None:
        asked = self.nonlinear_options
        for name in ("sub_centers", "interclass_threshold"):
            if name in asked and self.margin is None:
                raise ValueError(f"{asked[name]} works on cosines, and so needs a margin")
        if self.softcap is not None and self.margin is not None:
            raise ValueError(f"softcap needs margin=None: {self.margin} bounds the logits already")
        if "margin" in asked and "interclass_threshold" in asked:
            raise ValueError(
                f"{asked['interclass_threshold']} and {asked['margin']} cannot be combined: one "
                "drops the closest other classes, and the other stresses them"
            )
        if self.label_smoothing and asked:
            raise ValueError(f"label_smoothing is not supported with {' or '.join(asked.values())}")
        if self.gradient_samples and self.sample_rate < 1:
            raise ValueError(
                f"gradient_samples={self.gradient_samples} draws from all classes, and cannot be "
                f"combined with sample_rate={self.sample_rate}"
            )

    def _check_int8(self) -> None:
        lacking = {
            "margin=None": self.margin is None,
            f"engine={self.engine!r}": self.engine in ("native", "cuda"),
            f"sub_centers={self.sub_centers}": self.sub_centers > 1,
            "label_smoothing": self.label_smoothing > 0,
        }
        for name, asked in lacking.items():
            if asked:
                raise ValueError(f"compute_dtype='int8' is not supported with {name}")

    @property
    def nonlinear_options(self) -> dict[str, str]:
        """By argument, a description of those that make other logits more than a product."""
        unset = {"sub_centers": 1, "interclass_threshold": None, "softcap": None}
        values = {name: getattr(self, name) for name in unset}
        asked = {name: f"{name}={value}" for name, value in values.items() if value != unset[name]}
        if self.margin is not None and self.margin._stresses_hard_classes:
            asked["margin"] = type(self.margin).__name__
        return asked

    @property
    def shared_settings(self) -> dict[str, Any]:
        """What must be the same in every process."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "memory_budget"}

    @property
    def class_shape(self) -> tuple[int, ...]:
        """Of one class's weights."""
        return (self.width,) if self.sub_centers == 1 else (self.sub_centers, self.width)

    @property
    def margin_state(self) -> RunningState | None:
        return None if self.margin is None else self.margin._state

    @property
    def labels(self) -> Classes:
        return Classes(self.num_classes, self.ignore_index)

    @property
    def scale(self) -> float:
        return 1.0 if self.margin is None else self.margin.scale

    @property
    def is_random(self) -> bool:
        """Whether a training call needs a key."""
        return self.sample_rate < 1 or self.gradient_samples is not None

    @property
    def weighs_samples(self) -> bool:
        """Whether a drawn class stands for those left out. Margins keep Partial FC's rule."""
        return self.margin is None

    @property
    def unit_weights(self) -> bool:
        return self.margin is not None

    @property
    def unit_embeddings(self) -> bool:
        return self.margin is not None and self.normalize_embeddings

    def product_dtype(self, embeddings: str, training: bool = False) -> str:
        """The type of the products' operands, for embeddings (or autocast) of this type."""
        if embeddings not in _FLOATS:
            raise TypeError(f"embeddings must be floating-point, not {embeddings}")
        draws = training and self.gradient_samples is not None
        if self.compute_dtype is not None and (draws or self.compute_dtype != "int8"):
            return self.compute_dtype
        return "float32" if embeddings == "float64" else embeddings
