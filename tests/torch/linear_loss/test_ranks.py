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

from mpsoftmax.torch import linear_cross_entropy, linear_log_probs
from tests.draws import UNBIASED_BELOW
from tests.forks import start_process
from tests.torch.harness import DEVICE
from tests.torch.linear_loss.cases import (
    OPTIONS,
    biases,
    check,
    check_log_probs,
    dense,
    errors,
    make_case,
    use_engine,
    with_targets,
)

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
        found = function(x, matrix, labels, linear_bias=bias, **options)
        return [a.to_local() for a in found] if isinstance(found, tuple) else found.to_local()

    return loss


def a_sharded_weight_equals_the_dense_model(mesh):
    placements, reductions = [None, Replicate(), Shard(0), None], ["mean", "sum", "none", "mean"]
    for name, placement, reduction in zip(OPTIONS, placements, reductions):
        check(make_case(reduction=reduction, **OPTIONS[name]), class_parallel(mesh, placement))
    # Three ranks get 2, 2 and no classes, and their logits are far apart.
    check(make_case(classes=4, spread=100.0, z_loss=1e-3), class_parallel(mesh), tolerance=1e-4)
    for name in ("smoothed", "capped-and-smoothed"):
        check(make_case(classes=4, **OPTIONS[name]), class_parallel(mesh))


def sharded_log_probs_equal_the_dense_model(mesh):
    sharded = partial(class_parallel, mesh, function=linear_log_probs)
    check_log_probs(with_targets(make_case(bias=True, temperature=0.7), 4), sharded(Shard(0)))
    # Three ranks get 2, 2 and no classes.
    check_log_probs(make_case(classes=4, spread=30.0), sharded())
    check_log_probs(make_case(classes=4, bias=True, softcap=2.0), sharded())
    # The last rank's classes are all masked.
    case = make_case(bias=True)
    case.bias[19:] = -torch.inf
    check_log_probs(case._replace(labels=case.labels.clamp(max=18)), sharded())


def each_rank_draws_among_its_own_classes(mesh):
    def sharded(count):
        return class_parallel(mesh, None, partial(linear_cross_entropy, gradient_samples=count))

    torch.manual_seed(mesh.get_rank())
    case = make_case(rows=48, reduction="none", **OPTIONS["capped"])
    assert max(biases(sharded(2), case, repeats=20)) < UNBIASED_BELOW
    # Three ranks get 2, 2 and no classes.
    for name in ("smoothed", "capped-and-smoothed"):
        check(make_case(classes=4, **OPTIONS[name]), sharded(1024), tolerance=2e-3)


def only_scores_and_the_inputs_gradient_travel(mesh):
    x, matrix, _, labels, _ = make_case(classes=1000)
    matrix = distribute_tensor(matrix, mesh, [Shard(0)]).requires_grad_()
    for count, scores in ((None, [[2, 8], [2, 6]]), (4, [[2, 14]])):
        with torch.profiler.profile(record_shapes=True) as profile:
            loss = linear_cross_entropy(x.requires_grad_(), matrix, labels, gradient_samples=count)
            loss.backward()
        sent = [each.input_shapes[0] for each in profile.events() if each.name.startswith("gloo:")]
        assert sent == [[3 + 16], *scores, [19, 16]]
    assert matrix.grad.placements == (Shard(0),)


def mistakes_raise_on_every_rank(mesh):
    x, matrix, _, labels, _ = make_case()
    sharded, last = distribute_tensor(matrix, mesh, [Shard(0)]), mesh.get_rank() == mesh.size() - 1
    for other in ((-x, labels), (x, labels.flip(0)), (x[1:], labels[1:])):
        own_x, own_labels = other if last else (x, labels)
        for function in (linear_cross_entropy, linear_log_probs):
            with pytest.raises(ValueError, match="must pass the same input and target"):
                function(own_x, sharded, own_labels)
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
    sharded_log_probs_equal_the_dense_model(mesh)
    if engine == "native":
        each_rank_draws_among_its_own_classes(mesh)
        only_scores_and_the_inputs_gradient_travel(mesh)
        mistakes_raise_on_every_rank(mesh)
        data_parallel_wrappers_treat_it_as_a_linear_layer(mesh)
    if size == 2 and engine == "triton":
        compiled = torch.compile(linear_cross_entropy, fullgraph=True, backend="aot_eager")
        check(make_case(**OPTIONS["smoothed"]), class_parallel(mesh, Replicate(), compiled))
        compiled = torch.compile(linear_log_probs, fullgraph=True, backend="aot_eager")
        check_log_probs(make_case(bias=True), class_parallel(mesh, Replicate(), compiled))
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
