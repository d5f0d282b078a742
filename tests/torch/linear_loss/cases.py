"""Problems for `linear_cross_entropy` and `linear_log_probs`, and dense float64 models of them."""

from typing import NamedTuple

import torch
from torch.nn import functional

from mpsoftmax.torch import linear_cross_entropy, linear_log_probs
from mpsoftmax.torch.linear_loss import chunks
from tests.draws import bias_of
from tests.torch.harness import DEVICE


class Case(NamedTuple):
    x: torch.Tensor
    matrix: torch.Tensor
    bias: torch.Tensor | None
    labels: torch.Tensor
    options: dict


OPTIONS = {
    "plain": {},
    "bias-and-weights": {"bias": True, "weight": True},
    "smoothed": {"bias": True, "weight": True, "label_smoothing": 0.2, "z_loss": 0.01},
    "capped": {"bias": True, "softcap": 2.0, "z_loss": 0.1, "ignore_index": 1},
    "capped-and-smoothed": {"bias": True, "weight": True, "softcap": 2.0, "label_smoothing": 0.2},
}


def make_case(rows=19, classes=37, width=16, dtype=torch.float32, spread=3.0, **options):
    """About a third of the labels are ignored."""
    generator = torch.Generator().manual_seed(rows + classes)

    def normal(*shape, scale=1.0):
        return (torch.randn(shape, generator=generator) * scale).to(DEVICE, dtype)

    labels = torch.randint(classes, (rows,), generator=generator).to(DEVICE)
    labels[1::3] = options.get("ignore_index", -100)
    bias = normal(classes) if options.pop("bias", False) else None
    if options.get("weight"):
        options["weight"] = normal(classes).abs() + 0.1
    x, matrix = normal(rows, width), normal(classes, width, scale=spread / width**0.5)
    return Case(x, matrix, bias, labels, options)


def dense(x, matrix, labels, *, linear_bias=None, softcap=None, z_loss=0.0, **options):
    logits, weight = functional.linear(x, matrix, linear_bias), options.pop("weight", None)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    weight = logits.new_ones(len(matrix)) if weight is None else weight.to(logits.dtype)
    loss = functional.cross_entropy(logits, labels, weight, **options)
    counted = labels != options.get("ignore_index", -100)
    extra, reduction = z_loss * logits.logsumexp(1) ** 2 * counted, options.get("reduction", "mean")
    if reduction == "none":
        return loss + extra
    return loss + extra.sum() / (weight[labels[counted]].sum() if reduction == "mean" else 1)


def dense_log_probs(
    x, matrix, labels, *, linear_bias=None, temperature=1.0, softcap=None, ignore_index=-100
):
    logits = functional.linear(x, matrix, linear_bias)
    logits = (logits if softcap is None else softcap * torch.tanh(logits / softcap)) / temperature
    log_probs, targets = logits.log_softmax(-1), labels.reshape(*x.shape[:-1], -1)
    picked = log_probs.gather(-1, targets.clamp(min=0)).where(targets != ignore_index, 0)
    entropy = -(log_probs.exp() * log_probs.clamp(min=-1e3)).sum(-1)
    return picked.view(labels.shape), entropy, logits.logsumexp(-1), logits.argmax(-1)


def with_targets(case, count):
    """So many targets a row, among which some repeat and some are ignored."""
    labels = torch.stack([case.labels.roll(place // 2 * place) for place in range(count)], 1)
    return case._replace(labels=labels)


def check_log_probs(case, function=linear_log_probs, tolerance=2e-5, scale=1.0, used=(0, 1, 2)):
    """Compares the results, and the gradients of a weighted sum of the `used` ones."""

    def run(function, dtype=None):
        arrays = [a.detach().to(dtype or a.dtype) for a in case[:3] if a is not None]
        leaves = [a.requires_grad_() for a in arrays]
        x, matrix, bias = [*leaves, None][:3]
        *results, argmax = function(x, matrix, case.labels, linear_bias=bias, **case.options)
        upstream = [upstream_for(results[i], scale).roll(i) for i in used]
        gradients = torch.autograd.grad([results[i] for i in used], leaves, upstream)
        return [*(a.detach() for a in results), *gradients], argmax

    (found, argmax), (expected, best) = run(function), run(dense_log_probs, torch.float64)
    each = errors(found, expected)
    assert max(each[:3]) < 1e-4 and all(error < tolerance for error in each), each
    assert argmax.dtype == torch.int64 and torch.equal(argmax, best)
    return found


def upstream_for(loss, scale=1.0):
    """Of both signs, and not 1."""
    values = torch.arange(1, loss.numel() + 1, device=loss.device).cos() * scale
    return values.view(loss.shape).to(loss.dtype)


def outcome(function, case, dtype=None, scale=1.0):
    """The loss, and the gradients of the input, the matrix and any bias."""
    leaves = [a.detach().to(dtype or a.dtype).requires_grad_() for a in case[:3] if a is not None]
    x, matrix, bias = [*leaves, None][:3]
    loss = function(x, matrix, case.labels, linear_bias=bias, **case.options)
    return [loss.detach(), *torch.autograd.grad(loss, leaves, upstream_for(loss, scale))]


def errors(found, expected):
    assert [a.shape for a in found] == [a.shape for a in expected]
    return [float((a.double() - b).norm() / b.norm()) for a, b in zip(found, expected)]


def check(case, function=linear_cross_entropy, tolerance=2e-5, scale=1.0):
    found = outcome(function, case, scale=scale)
    each = errors(found, outcome(dense, case, torch.float64, scale))
    assert all(error < tolerance for error in each), each
    return found


def biases(function, case, repeats=40):
    """`bias_of` each gradient that `function` estimates, whose loss must be exact."""
    loss, *exact = outcome(dense, case, torch.float64)
    losses, *estimates = map(torch.stack, zip(*(outcome(function, case) for _ in range(repeats))))
    assert errors([losses], [loss.expand_as(losses)])[0] < 2e-5
    return [bias_of(a.cpu().numpy(), b.cpu().numpy()) for a, b in zip(estimates, exact)]


def use_engine(patch, name):
    """With chunks of 8 rows."""
    patch.setattr("mpsoftmax.torch.linear_loss.smoothing._BLOCK_ELEMENTS", 400)
    patch.setattr(chunks, "engine_name", lambda *_: name)
    patch.setattr(chunks, "rows_per_chunk", lambda *_: 8)
    patch.setattr("mpsoftmax.torch.linear_loss.labels.ROW_STEP", 2)
