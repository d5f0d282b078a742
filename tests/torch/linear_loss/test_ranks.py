"""Real processes, each of which checks its results against the dense float64 model."""

import copy
import datetime
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from mpsoftmax.torch import linear_cross_entropy
from tests.forks import start_process
from tests.torch.harness import DEVICE
from tests.torch.linear_loss.cases import OPTIONS, check, dense, errors, make_case, use_engine

pytestmark = pytest.mark.skipif(DEVICE.type == "cuda", reason="the ranks' mesh is of CPUs")


def class_parallel(mesh, input_placement=None, function=linear_cross_entropy):
    def spread(tensor, placement):
        return DTensor.from_local(tensor, mesh, [Replicate()]).redistribute(mesh, [placement])

    def loss(x, matrix, labels, linear_bias, **options):
        if input_placement is None:
            matrix = spread(matrix, Shard(0))
            return function(x, matrix, labels, linear_bias=linear_bias, **options)
        bias = None if linear_bias is None else spread(linear_bias, Shard(0))
        x, matrix = spread(x, input_placement), spread(matrix, Shard(0))
        return function(x, matrix, labels, linear_bias=bias, **options).to_local()

    return loss


def a_sharded_weight_equals_the_dense_model(mesh):
    placements, reductions = [None, Replicate(), Shard(0), None], ["mean", "sum", "none", "mean"]
    for name, placement, reduction in zip(OPTIONS, placements, reductions):
        check(make_case(reduction=reduction, **OPTIONS[name]), class_parallel(mesh, placement))
    # Three ranks get 2, 2 and no classes, and their logits are far apart.
    check(make_case(classes=4, spread=100.0, z_loss=1e-3), class_parallel(mesh), tolerance=1e-4)
    for name in ("smoothed", "capped-and-smoothed"):
        check(make_case(classes=4, **OPTIONS[name]), class_parallel(mesh))


def only_scores_and_the_inputs_gradient_travel(mesh):
    x, matrix, _, labels, _ = make_case(classes=1000)
    matrix = distribute_tensor(matrix, mesh, [Shard(0)]).requires_grad_()
    with torch.profiler.profile(record_shapes=True) as profile:
        linear_cross_entropy(x.requires_grad_(), matrix, labels).backward()
    sent = [event.input_shapes[0] for event in profile.events() if event.name.startswith("gloo:")]
    assert sent == [[3 + 16], [2, 8], [2, 6], [19, 16]]
    assert matrix.grad.placements == (Shard(0),)


def mistakes_raise_on_every_rank(mesh):
    x, matrix, _, labels, _ = make_case()
    sharded, last = distribute_tensor(matrix, mesh, [Shard(0)]), mesh.get_rank() == mesh.size() - 1
    for other in ((-x, labels), (x, labels.flip(0)), (x[1:], labels[1:])):
        own_x, own_labels = other if last else (x, labels)
        with pytest.raises(ValueError, match="must pass the same input and target"):
            linear_cross_entropy(own_x, sharded, own_labels)
    with pytest.raises(ValueError, match="label 37 in row 0"):
        linear_cross_entropy(x, sharded, labels * 0 + 37)
    with pytest.raises(ValueError, match="sharded by rows"):
        linear_cross_entropy(x, distribute_tensor(matrix, mesh, [Shard(1)]), labels)


class TiedModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(37, 16)

    def forward(self, tokens, loss):
        return loss(self.embedding(tokens[:-1]).tanh(), self.embedding.weight, tokens[1:])


def data_parallel_wrappers_treat_it_as_a_linear_layer(mesh):
    torch.manual_seed(0)
    model, tokens = TiedModel(), torch.randint(37, (mesh.size(), 12))[mesh.get_rank()]

    def gradient(wrap, loss):
        wrapped = wrap(copy.deepcopy(model))
        wrapped(tokens, loss).backward()
        (found,) = (p.grad for p in wrapped.parameters())
        return found.full_tensor() if isinstance(found, DTensor) else found

    for wrap in (DistributedDataParallel, partial(fully_shard, mesh=mesh)):
        assert errors([gradient(wrap, linear_cross_entropy)], [gradient(wrap, dense)])[0] < 2e-5


def rank_checks(rank, size, engine, folder):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, size, rank)
    mesh = init_device_mesh("cpu", (size,))
    use_engine(pytest.MonkeyPatch(), engine)
    a_sharded_weight_equals_the_dense_model(mesh)
    if engine == "native":
        only_scores_and_the_inputs_gradient_travel(mesh)
        mistakes_raise_on_every_rank(mesh)
        data_parallel_wrappers_treat_it_as_a_linear_layer(mesh)
    if size == 2 and engine == "triton":
        compiled = torch.compile(linear_cross_entropy, fullgraph=True, backend="aot_eager")
        check(make_case(**OPTIONS["smoothed"]), class_parallel(mesh, Replicate(), compiled))
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("size", "engine"),
    [(2, "native"), (3, "native"), pytest.param(2, "triton", marks=pytest.mark.slow)],
)
def test_ranks(size, engine, tmp_path):
    processes = [start_process(rank_checks, rank, size, engine, tmp_path) for rank in range(size)]
    for process in processes:
        process.join(300)
    assert [process.exitcode for process in processes] == [0] * size
