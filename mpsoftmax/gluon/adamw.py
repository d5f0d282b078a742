"""AdamW, which MXNet 1.9 has no optimizer for."""

import math
from typing import Any

from mpsoftmax.gluon.compat import mx


class AdamW(mx.optimizer.Adam):
    """`torch.optim.AdamW`'s rule, with the arguments of MXNet's Adam.

    MXNet's Adam adds `wd * weight` to the gradient. Here the weight shrinks by `lr * wd` directly.
    """

    def update(self, index: int, weight: Any, grad: Any, state: Any) -> None:
        self._update_count(index)
        lr, steps = self._get_lr(index), self._index_update_count[index]
        if decay := lr * self._get_wd(index):
            weight *= 1 - decay
        # The operator has no bias correction, so it goes into the rate and into epsilon.
        root_correction = math.sqrt(1 - self.beta2**steps)
        settings = {
            "lr": lr * root_correction / (1 - self.beta1**steps),
            "epsilon": self.epsilon * root_correction,
            "beta1": self.beta1,
            "beta2": self.beta2,
            "rescale_grad": self.rescale_grad,
            "clip_gradient": self.clip_gradient or -1,
        }
        mx.nd.adam_update(weight, grad, *state, out=weight, **settings)
