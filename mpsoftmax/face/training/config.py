"""The face job's config keys."""

from dataclasses import dataclass, replace
from typing import Any

import mpsoftmax
from mpsoftmax.face.trunks.architectures import BUILT_IN, Kind, TrunkSpec, kind_of
from mpsoftmax.face.trunks.model_options import CHANNEL_ORDERS, HELP, ModelOptions
from mpsoftmax.run.config import RunConfig
from mpsoftmax.run.settings import setting

# Each loss's margin class, and what the numbers in `margin` are to it.
_MARGINS = {
    "arcface": ("ArcFace", ("margin",)),
    "cosface": ("CosFace", ("margin",)),
    "combined": ("CombinedMargin", ("m1", "m2", "m3")),
    "adaface": ("AdaFace", ("margin", "h")),
    "curricularface": ("CurricularFace", ("margin",)),
    "magface": ("MagFace", ("smallest", "largest")),
}
_SCORES = ("accuracy", "rank1", "map", "tar_at_0.1", "tar_at_0.01", "tar_at_0.001")


@dataclass(frozen=True)
class FaceConfig(RunConfig):
    data: str | None = setting(
        None, "a .rec, a .lst or a folder per person (default: the ORL faces)"
    )
    images: str | None = setting(None, "a .lst's images, if not beside the list")
    path_column: str | None = setting(
        None, "heading or number, from 1, of a list's paths, if unclear"
    )
    label_column: str | None = setting(None, "the same for its labels")
    augment: str = setting(
        "flip", "jitter also moves, turns and brightens", choices=("off", "flip", "jitter")
    )
    flip: bool | None = setting(
        None, "use mirror images, in training and in validation (default: yes, or as init does)"
    )
    workers: int | None = setting(
        None, "loading processes per training process (default: by the cores)", least=0, most=256
    )
    max_damaged: float = setting(0.05, "share of unreadable images allowed", least=0, most=1)

    trunk: str = setting(
        "iresnet50", f"the network: your own package.module:function, or {', '.join(BUILT_IN)}"
    )
    embedding_size: int = setting(512, "width of the embedding")
    image_size: tuple[int, ...] = setting((112, 112), "height and width of the input")
    init: str | None = setting(
        None, "fine-tune this run, model folder, *.pt, *.onnx or *-symbol.json"
    )
    pixel_range: tuple[float, ...] = setting((), f"of init: {HELP['pixel_range']}")
    channel_order: str | None = setting(
        None, f"of init: {HELP['channel_order']}", choices=CHANNEL_ORDERS
    )
    embedding_output: str | None = setting(None, f"of init: {HELP['embedding_output']}")
    init_head: str | None = setting(
        None, "a run or saved head, whose people keep their class weights"
    )
    new_head: str = setting(
        "means",
        "with init alone, class weights start as their people's mean embeddings, or at random",
        choices=("means", "random"),
    )
    head_lr: float | None = setting(None, "the head's peak learning rate (default: lr)", least=0)
    trunk_wait: int = setting(0, "first steps in which only the head learns", least=0)

    loss: str = setting("arcface", "the margin, or none", choices=(*_MARGINS, "softmax"))
    margin: tuple[float, ...] = setting(
        (),
        "m (default: the loss's own); m1 m2 m3 for combined; m and h for adaface; "
        "the smallest and largest m for magface",
    )
    scale: float = setting(64.0, "factor on the cosines", above=0)
    magface_lengths: tuple[float, ...] = setting(
        (), "embeddings' lengths at magface's two margins (default: 10 110)"
    )
    magface_regularizer: float | None = setting(
        None, "weight of magface's reward for long embeddings (default: 35)", least=0
    )
    sub_centers: int = setting(1, "rows of weights for each class", least=1, most=8)
    interclass_threshold: float | None = setting(
        None, "other classes' cosines above this count as 0", above=0, most=1
    )
    label_smoothing: float = setting(
        0.0, "share of the target spread over all classes", least=0, most=1
    )

    weight_dtype: str = setting(
        "float32",
        "type of the class weights and their optimizer state (bfloat16: PyTorch only)",
        choices=("float32", "bfloat16"),
    )

    holdout: float | None = setting(
        None, "people, or a share of them, to validate on and not train", above=0, replaces="pairs"
    )
    validation: str | None = setting(None, "labelled images to validate on", replaces="pairs")
    validation_images: str | None = setting(None, "their folder, if they are a list's")
    best_by: str = setting("accuracy", "the score that picks the best model", choices=_SCORES)
    pairs: tuple[str, ...] = setting((), "pair lists or .bin files to verify on")
    pair_images: str | None = setting(None, "the pair lists' images, if not beside the lists")
    verify_every: int = setting(2000, "steps between verifying and saving", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if ":" not in self.trunk:
            object.__setattr__(self, "trunk", self.trunk.lower())
        if self.holdout and self.holdout > 1 and self.holdout % 1:
            raise ValueError(f"holdout is {self.holdout}: give a whole number, or a share below 1")
        if self.head_lr is not None and not self.lr:
            raise ValueError("head_lr needs an lr above 0; trunk_wait holds the trunk still")
        labelled = self.holdout or self.validation or not (self.data or self.pairs)
        if self.best_by != "accuracy" and not labelled:
            raise ValueError(f"best_by {self.best_by} needs labelled images: holdout or validation")
        self.trunk_spec()
        self.make_margin()

    @property
    def cpu_will_do(self) -> bool:
        return self.data is None

    def resumed(self, started: "FaceConfig") -> "FaceConfig":
        """The checkpoint has the weights, and the stored config the sizes that `init` decided."""
        decided = ["embedding_size", "image_size"] if self.init else []
        if self.init and Kind.USER_CODE not in (kind_of(self.trunk), kind_of(started.trunk)):
            decided.append("trunk")
        stored = {key: getattr(started, key) for key in decided}
        stored |= {"pixel_range": (), "channel_order": None, "embedding_output": None}
        return replace(self, init=None, init_head=None, **stored)

    def rates(self, step: int, lr: float) -> tuple[float, float]:
        head = lr if self.head_lr is None else lr * self.head_lr / self.lr
        return 0.0 if step < self.trunk_wait else lr, head

    def init_options(self) -> ModelOptions:
        given = [key for key in HELP if getattr(self, key)]
        if given and self.init is None:
            raise ValueError(f"{given[0]} describes the model in init, which is not set")
        return ModelOptions(**{key: getattr(self, key) for key in given})

    def trunk_spec(self) -> TrunkSpec:
        sides: Any = self.image_size * 2 if len(self.image_size) == 1 else self.image_size
        return TrunkSpec(self.trunk, self.embedding_size, sides)

    def make_margin(self) -> Any:
        given = {"lengths": self.magface_lengths, "regularizer": self.magface_regularizer}
        magface: dict[str, Any] = {
            k: value for k, value in given.items() if value not in ((), None)
        }
        if magface and self.loss != "magface":
            raise ValueError(f"magface_{next(iter(magface))} is set, but loss is {self.loss}")
        if self.loss == "softmax":
            return None
        name, meanings = _MARGINS[self.loss]
        counts = {"combined": (3,), "magface": (0, 2)}.get(self.loss, range(len(meanings) + 1))
        if len(self.margin) not in counts:
            raise ValueError(
                f"margin is {list(self.margin)}, but {self.loss} takes [{', '.join(meanings)}]"
                + ("; --margin none gives its default" if 0 in counts else "")
            )
        numbers: dict[str, Any] = dict(zip(meanings, self.margin))
        if self.loss == "magface" and self.margin:
            numbers = {"margins": self.margin}
        return getattr(mpsoftmax, name)(**numbers, **magface, scale=self.scale)

    def head_options(self) -> dict[str, Any]:
        """The arguments that both frameworks' heads share."""
        return {
            "margin": self.make_margin(),
            "sample_rate": self.sample_rate,
            "gradient_samples": self.gradient_samples,
            "sub_centers": self.sub_centers,
            "interclass_threshold": self.interclass_threshold,
            "label_smoothing": self.label_smoothing,
            "engine": self.engine,
            "compute_dtype": self.compute_dtype,
            "seed": self.seed,
        }
