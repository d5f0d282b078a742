"""The mean loss and its gradients in float64, by chunks of classes so that any size fits."""

import math
from typing import NamedTuple

import torch
from torch.nn.functional import normalize

CHUNK = 2**16
MARGIN, SCALE = 0.5, 64.0


class Exact(NamedTuple):
    loss: torch.Tensor
    x_gradient: torch.Tensor
    # For the last chunk of classes.
    weight_gradient: torch.Tensor


def arcface(cosines: torch.Tensor) -> torch.Tensor:
    angles = cosines.acos() + MARGIN
    return torch.where(angles < math.pi, angles.cos(), cosines - MARGIN * math.sin(MARGIN))


def exact(
    x: torch.Tensor, labels: torch.Tensor, weight: torch.Tensor, margin: bool = True
) -> Exact:
    x = x.detach().double().requires_grad_()
    stops = range(len(weight), 0, -CHUNK)

    def chunk(stop: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The chunk's rows, its logits, and the sum of the targets' among them."""
        start = max(stop - CHUNK, 0)
        rows = weight[start:stop].detach().double().requires_grad_()
        here = ((labels >= start) & (labels < stop)).nonzero()[:, 0]
        targets = (here, labels[here] - start)
        if margin:
            cosines = normalize(x) @ normalize(rows).T
            logits = SCALE * cosines.index_put(targets, arcface(cosines[targets]))
        else:
            logits = x @ rows.T
        return rows, logits, logits[targets].sum()

    with torch.no_grad():
        parts = [(logits.logsumexp(1), target) for _, logits, target in map(chunk, stops)]
        log_total = torch.stack([part for part, _ in parts]).logsumexp(0)
        loss = log_total.mean() - sum(target for _, target in parts) / len(x)
    for stop in reversed(stops):
        rows, logits, target = chunk(stop)
        (((logits - log_total[:, None]).exp().sum() - target) / len(x)).backward()
    return Exact(loss, x.grad, rows.grad)
