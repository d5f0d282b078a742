"""Runs a `Problem` through the PyTorch head: on the GPU if there is one."""

import torch

from mpsoftmax.torch import ShardedSoftmaxHead, ShardSGD
from tests.reference import Outcome

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ENGINES = ["native", "triton"]


def on_device(array, **options):
    return torch.tensor(array, device=DEVICE, **options)


def make_head(problem, **options):
    head = ShardedSoftmaxHead(len(problem.weight), problem.weight.shape[-1], **options).to(DEVICE)
    head.set_weight(problem.weight)
    if problem.bias is not None:
        head.set_bias(problem.bias)
    return head


def backward(head, problem, loss=None):
    """The losses and the embeddings' gradient. `loss` is a function of two scores."""
    x, y = on_device(problem.x, requires_grad=True), on_device(problem.y)
    losses = loss(*head.scores(x, y)[:2]) if loss else head(x, y, reduction="none")
    losses.backward(on_device(problem.upstream))
    return losses.detach(), x.grad


def run(problem, late=False, loss=None, **options):
    """With `late`, the weights' gradients are ShardSGD's first momentum."""
    head = make_head(problem, **options)
    optimizer = ShardSGD(head, lr=0.1, momentum=0.9) if late else None
    losses, x_gradient = backward(head, problem, loss)
    gradients = [p.grad for p in head.parameters()]
    if late:
        assert all(gradient.value.stored is None for gradient in gradients)
        optimizer.step()
        gradients = [optimizer.state[p]["momentum_buffer"] for p in head.parameters()]
    arrays = [a.cpu().numpy() for a in (losses, x_gradient, *gradients)]
    return Outcome(*[*arrays, None][:4])
