"""The loss scale of a float16 trunk in Gluon. PyTorch's jobs use its own `GradScaler`."""

from dataclasses import dataclass

GROWTH_STEPS = 2000


@dataclass
class LossScale:
    """A factor on the loss that keeps float16 gradients between underflow and overflow.

    Gluon sums the rows' losses, so a factor of 1 already scales their mean by the batch size.
    """

    factor: float = 1.0
    good_steps: int = 0

    def update(self, overflowed: bool) -> None:
        self.good_steps += 1
        if overflowed or self.good_steps >= GROWTH_STEPS:
            self.factor *= 0.5 if overflowed else 2
            self.good_steps = 0
