"""What loops do with `.grad`. Each runs on our model and on a dense float64 one."""

import copy
import math
import pickle
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm

from mpsoftmax.torch import ArcFace, ShardAdamW, ShardedEmbedding, ShardSGD, keep_sharded
from tests.reference import assert_close
from tests.torch.harness import DEVICE
from tests.torch.ranks import on_ranks
from tests.torch.wrapped import ADAMW, SGD, Dense, Model, arrays_of, my_batch, train

pytestmark = pytest.mark.filterwarnings("ignore:something needed the elements")


def discard_a_batch(how):
    def loop(run):
        run.loss(9).backward()
        how(run)
        run.loss().backward()

    return loop


def clip(**options):
    def loop(run):
        run.loss().backward()
        run.results.append(clip_grad_norm_(run.parameters, 0.02, **options))
        assert run.results[-1] > 0.02

    return loop


def divide_after_accumulating(run):
    for step in range(3):
        run.loss(step).backward()
    for parameter in run.parameters:
        parameter.grad /= 3


def scale_between_passes(run):
    for step in range(3):
        run.loss(step).backward()
        for number, parameter in enumerate(run.parameters):
            parameter.grad.data.mul_(torch.tensor(1 / (2 + number)))


def two_calls_in_one_graph(run):
    (run.loss(1) + run.loss(2) * 2).backward()


def zero_gradient(run):
    run.loss().backward()
    run.model.zero_grad(set_to_none=False)


def clip_by_value(run):
    run.loss().backward()
    clip_grad_value_(run.parameters, 0.01)


def replace_the_gradients(run):
    run.loss().backward()
    for parameter in run.parameters:
        parameter.grad.data = parameter.grad.data.tanh()
        parameter.grad = parameter.grad / 3
    run.results.append(clip_grad_norm_(run.parameters, 0.02))


def assign_plain_tensors(run):
    run.loss().backward()
    for parameter in run.parameters:
        parameter.grad = parameter.grad.clone()
    run.results.append(clip_grad_norm_(run.parameters, 0.02))


def hooks(run):
    def double(parameter):
        parameter.grad.mul_(2)

    seen = []
    handles = [
        run.weight.register_hook(seen.append),
        run.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01)),
        run.weight.register_post_accumulate_grad_hook(double),
    ]
    run.loss().backward()
    for handle in handles:
        handle.remove()
    assert len(seen) == 1


def a_hook_that_keeps_the_gradient(run):
    seen = []
    with run.weight.register_hook(seen.append):
        run.loss().backward()
    run.weight.grad.mul_(2)
    run.step()
    run.results.append(run.total(seen[0].square().sum()))


def a_penalty_in_the_same_graph(run):
    (run.loss() + run.weight.square().sum() * 0.1).backward()
    run.results.append(clip_grad_norm_(run.parameters, 0.1))


def a_penalty_that_goes_back_first(run):
    (run.weight.square().sum() * 0.1).backward()
    run.loss().backward()
    run.results.append(clip_grad_norm_(run.parameters, 0.1))


def sharpness_aware(run):
    run.loss().backward()
    with torch.no_grad():
        before = [parameter.data.clone() for parameter in run.parameters]
        factor = 0.05 / get_total_norm([parameter.grad for parameter in run.parameters])
        for parameter in run.parameters:
            parameter.add_(parameter.grad * factor)
    run.model.zero_grad()
    run.loss().backward()
    for parameter, data in zip(run.parameters, before):
        parameter.data = data


FUSED = {
    "model.zero_grad": discard_a_batch(lambda run: run.model.zero_grad()),
    "zeros from the model": discard_a_batch(lambda run: run.model.zero_grad(False)),
    "zeros from the optimizer": discard_a_batch(lambda r: [o.zero_grad(False) for o in r.steppers]),
    "clip": clip(),
    "clip without foreach": clip(foreach=False),
    "clip the largest": clip(norm_type=math.inf),
    "divide": divide_after_accumulating,
    "scale between passes": scale_between_passes,
    "two calls": two_calls_in_one_graph,
}
STORING = [
    zero_gradient,
    clip_by_value,
    replace_the_gradients,
    assign_plain_tensors,
    hooks,
    a_hook_that_keeps_the_gradient,
    a_penalty_in_the_same_graph,
    a_penalty_that_goes_back_first,
    sharpness_aware,
]
LOOPS = FUSED | {loop.__name__: loop for loop in STORING}
OPTIMIZERS = {
    "ShardSGD beside SGD": lambda model: model.make_optimizers(True),
    "ShardSGD": lambda model: [ShardSGD(model, **SGD)],
    "ShardAdamW": lambda model: [ShardAdamW(model.parameters(), **ADAMW)],
    "SGD": lambda model: [torch.optim.SGD(model.parameters(), foreach=True, **SGD)],
    "AdamW": lambda model: [torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)],
}


def runs(kind, **options):
    """Our model and the dense one, behind the same names."""
    model = Model(**options)
    dense, steppers = Dense(model, adam="Adam" in kind), OPTIMIZERS[kind](model)
    ddp = DDP(keep_sharded(model)) if dist.is_initialized() else model

    def total(part):
        if dist.is_initialized():
            dist.all_reduce(part)
        return part

    ours = SimpleNamespace(model=model, parameters=list(model.parameters()), steppers=steppers)
    ours.loss, ours.total = lambda step=0: ddp(*my_batch(step, 29)), total
    theirs = SimpleNamespace(model=dense.optimizer, parameters=dense.arrays, dense=dense)
    theirs.loss, theirs.total, theirs.steppers = dense.loss, lambda x: x, [dense.optimizer]
    for run in (ours, theirs):
        run.weight, run.results = run.parameters[4], []
        run.step = lambda run=run: [(o.step(), o.zero_grad()) for o in run.steppers]
    return ours, theirs


def compare(name, kind):
    options = {"margin": ArcFace(scale=8)} if kind in ("ShardSGD", "SGD") else {"bias": True}
    ours, theirs = runs(kind, **options)
    for run in (ours, theirs):
        # The changes must stand out from float32's rounding of the weights.
        run.loss(8).backward()
        run.step()
        for _ in range(2):
            LOOPS[name](run)
            if run is ours and name in FUSED and "Shard" in kind:
                assert run.weight.grad.value.stored is None
            run.step()
    assert name not in FUSED or not ours.model.head._state.warned_of_storing
    theirs.dense.assert_equals(ours.model)
    for found, expected in zip(ours.results, theirs.results, strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_gives_the_dense_models_result(name, kind):
    compare(name, kind)


@pytest.mark.parametrize("kind", ["ShardSGD beside SGD", "ShardAdamW", "SGD"])
@on_ranks(3)
def test_loops_on_three_ranks(kind):
    warnings.filterwarnings("ignore", "something needed the elements")
    for name in LOOPS:
        compare(name, kind)


@on_ranks(3)
def test_grad_scaler_skips_trunk_and_head_together_on_every_rank():
    for kind in ("ShardSGD", "ShardAdamW", "SGD", "AdamW"):
        ours, theirs = runs(kind, bias=True)
        scaler, (optimizer,) = torch.amp.GradScaler(DEVICE.type, 1024), ours.steppers
        for step, fault in enumerate([None, "trunk", "one shard", None, "loss", None]):
            scaler.scale(ours.loss(step) * (math.inf if fault == "loss" else 1)).backward()
            if fault == "trunk":
                ours.parameters[0].grad[0] = math.inf
            if fault == "one shard" and dist.get_rank() == 1:
                ours.weight.grad.mul_(math.inf)
            if step % 2:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 128 and not ours.model.head._state.warned_of_storing
        theirs.dense.train([0, 3, 5]).assert_equals(ours.model)


@on_ranks(3, ["gloo"])
def test_one_rank_may_look_at_its_shards_gradient_but_not_average_it():
    warnings.filterwarnings("ignore", "something needed the elements")
    ours, theirs = runs("ShardSGD", bias=True)
    for run in (ours, theirs):
        run.loss().backward()
    if dist.get_rank() == 0:
        gradient, expected = ours.weight.grad, theirs.weight.grad[:10]
        assert_close(gradient.data.norm(2), expected.norm())
        assert_close(torch.norm(gradient, p=1), expected.norm(1))
        assert gradient.value.stored is None
        for copied in (
            gradient.numpy(),
            copy.deepcopy(gradient),
            pickle.loads(pickle.dumps(gradient)),
        ):
            assert_close(copied, expected)
    with pytest.raises(ValueError, match="gradients of different classes"):
        dist.all_reduce(ours.weight.grad)
    for run in (ours, theirs):
        clip_grad_norm_(run.parameters, 0.02)
        run.step()
    theirs.dense.assert_equals(ours.model)


@pytest.mark.parametrize("weight_dtype", ["float32", "bfloat16"])
def test_reading_the_gradient_changes_no_sampled_step_and_warns_once(weight_dtype):
    models = [Model(200, bias=True, sample_rate=0.2, weight_dtype=weight_dtype) for _ in range(2)]
    start = arrays_of(models[0])
    train(models[0], models[0].make_optimizers(True), range(3), 200)
    with pytest.warns(UserWarning, match="needed the elements") as said:
        read = lambda: models[1].head.weight.grad.abs().max()  # noqa: E731
        train(models[1], models[1].make_optimizers(True), range(3), 200, read)
    assert len(said) == 1
    for plain, read, first in list(zip(*map(arrays_of, models), start))[4:]:
        assert torch.equal(
            (plain == first).view(200, -1).all(1), (read == first).view(200, -1).all(1)
        )
        assert_close(read - first, plain - first, 1e-5 if weight_dtype == "float32" else 0.2)


def test_tied_weights_clip_without_storing():
    model, tokens = Model(bias=True), torch.tensor([3, 5, 3, 28])
    head, (weight, bias) = model.head, (a.requires_grad_() for a in arrays_of(model)[4:])
    optimizer, on_device = ShardSGD(head, 1.0), tokens.to(DEVICE)
    head(ShardedEmbedding(head)(on_device), on_device.flip(0)).backward()
    torch.nn.functional.cross_entropy(weight[tokens] @ weight.T + bias, tokens.flip(0)).backward()
    assert_close(clip_grad_norm_(head.parameters(), 0.1), clip_grad_norm_([weight, bias], 0.1))
    assert head.weight.grad.value.stored is None
    optimizer.step()
    for before, after in zip((weight, bias), arrays_of(model)[4:]):
        assert_close(before - after, before.grad)


def test_groups_give_the_bias_its_own_settings():
    ours, theirs = runs("SGD", bias=True)
    for run, kind in ((ours, ShardSGD), (theirs, torch.optim.SGD)):
        groups = [{"params": run.parameters[:5]}, {"params": run.parameters[5:], "lr": 0.5}]
        run.steppers = [kind(groups, **SGD)]
        for step in range(3):
            run.loss(step).backward()
            run.step()
    theirs.dense.assert_equals(ours.model)


@pytest.mark.slow
def test_a_whole_step_inside_torch_compile():
    ours, theirs = runs("ShardSGD", bias=True)

    def step(x, labels):
        ours.model(x, labels).backward()
        clip_grad_norm_(ours.parameters, 0.2)
        ours.step()

    compiled = torch.compile(step, backend="aot_eager")
    for number in range(3):
        compiled(*my_batch(number, 29))
    theirs.dense.train(range(3), max_norm=0.2).assert_equals(ours.model)
