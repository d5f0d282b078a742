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


def _cosines(x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    cosines = normalize(x) @ normalize(rows.flatten(0, -2)).T
    return cosines if rows.ndim == 2 else cosines.unflatten(1, rows.shape[:2]).amax(2)


def exact(
    x: torch.Tensor,
    labels: torch.Tensor,
    weight: torch.Tensor,
    margin: bool | str = True,
    softcap: float | None = None,
    drawn: torch.Tensor | None = None,
) -> Exact:
    """ArcFace, no margin, or the first step of "filtered", "curricular" or "magface".

    With `drawn`, the gradient for each row's other classes comes from its (B, k) of those.
    """
    x = x.detach().double().requires_grad_()
    stops = range(len(weight), 0, -CHUNK)
    own = _cosines(x.detach(), weight[labels].detach().double()).diagonal()

    def with_margin(cosines: torch.Tensor, targets: tuple) -> torch.Tensor:
        target = arcface(cosines[targets])
        if margin == "magface":
            angle = cosines[targets].acos() + 0.45 + 0.0035 * (lengths()[targets[0]] - 10)
            target = torch.where(cosines[targets] > 0, angle.cos(), cosines[targets])
        elif margin == "filtered":
            cosines = cosines.masked_fill(cosines > 0.4, 0)
        elif margin == "curricular":
            hard = cosines > (own.acos() + MARGIN).cos()[:, None]
            cosines = torch.where(hard, cosines * (0.01 * own.mean() + cosines), cosines)
        return SCALE * cosines.index_put(targets, target)

    def lengths() -> torch.Tensor:
        return x.norm(dim=1).clamp(10, 110)

    def chunk(stop: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The chunk's rows, its logits, and (B,) the targets' among them or 0."""
        start = max(stop - CHUNK, 0)
        rows = weight[start:stop].detach().double().requires_grad_()
        here = ((labels >= start) & (labels < stop)).nonzero()[:, 0]
        targets = (here, labels[here] - start)
        logits = with_margin(_cosines(x, rows), targets) if margin else x @ rows.T
        if softcap is not None:
            logits = softcap * torch.tanh(logits / softcap)
        return rows, logits, logits.new_zeros(len(x)).index_put((here,), logits[targets])

    with torch.no_grad():
        parts = [(logits.logsumexp(1), target) for _, logits, target in map(chunk, stops)]
        log_total = torch.stack([part for part, _ in parts]).logsumexp(0)
        losses = log_total - sum(target for _, target in parts)
        loss, misses = losses.mean(), -(-losses).expm1()
    for stop in reversed(stops):
        rows, logits, target = chunk(stop)
        if drawn is None:
            objective = (logits - log_total[:, None]).exp().sum(1) - target
        else:
            places = drawn - (stop - len(rows))
            inside = places.clamp(0, len(rows) - 1)
            objective = misses * ((logits.gather(1, inside) * (inside == places)).mean(1) - target)
        objective.mean().backward()
    if margin == "magface":
        penalty = 35 * (lengths() / 110**2 + 1 / lengths()).mean()
        penalty.backward()
        loss += penalty.detach()
    return Exact(loss, x.grad, rows.grad)
