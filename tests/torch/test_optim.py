import copy

import numpy as np
import pytest
import torch

from mpsoftmax.torch import ShardAdamW, ShardSGD, clip_grad_norm_
from tests.reference import SETTINGS, assert_close, dense, dense_losses, make_problem
from tests.torch.harness import DEVICE, ENGINES, backward, make_head, on_device
from tests.torch.wrapped import SGD, Dense, Model, arrays_of, train

ARCFACE = SETTINGS["arcface"]
OPTIMIZERS = {
    "sgd": (ShardSGD, torch.optim.SGD, {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1}),
    "bare-sgd": (ShardSGD, torch.optim.SGD, {"lr": 0.01}),
    "nesterov": (ShardSGD, torch.optim.SGD, {"lr": 0.01, "momentum": 0.8, "nesterov": True}),
    "adamw": (ShardAdamW, torch.optim.AdamW, {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.3}),
}


@pytest.fixture
def labels_checked_late(monkeypatch):
    """The CPU behaves as a GPU does."""
    monkeypatch.setattr("mpsoftmax.torch.step.device_checks.reading_waits", lambda _: True)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["arcface", "bias"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_follows_torch_with_a_schedule_accumulation_and_clipping(
    optimizer, name, engine, short_blocks
):
    problem, options = make_problem(9, 20, 16, **SETTINGS[name]), dict(SETTINGS[name])
    head = make_head(problem, engine=engine, memory_budget=600, **options)
    options.pop("bias", None)
    exact = [p.detach().double().cpu().requires_grad_() for p in head.parameters()]
    ours, theirs, arguments = OPTIMIZERS[optimizer]
    optimizers = [ours(head, **arguments), theirs(exact, **arguments)]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in optimizers]
    for step, batches in enumerate([[9], [5, 20], [9]]):
        for batch in batches:
            x, y = make_problem(batch, 20, 16, seed=step + batch)[:2]
            head(on_device(x), on_device(y)).backward()
            dense_losses(
                torch.tensor(x).double(), torch.tensor(y), *exact, **options
            ).mean().backward()
        if step:
            assert_close(clip_grad_norm_(head, 0.3), torch.nn.utils.clip_grad_norm_(exact, 0.3))
        for stepper, schedule in zip(optimizers, schedules):
            stepper.step()
            stepper.zero_grad()
            schedule.step()
    for mine, expected, start in zip(head.parameters(), exact, (problem.weight, problem.bias)):
        assert_close(mine.detach().cpu().numpy() - start, expected.detach().numpy() - start)


@pytest.mark.parametrize("discard", ["optimizer", "head", "autograd.grad"])
def test_a_discarded_backward_pass_leaves_no_trace(discard):
    problem, other = make_problem(9, 20, 16), make_problem(9, 20, 16, seed=1)
    head = make_head(problem, **ARCFACE)
    optimizer = ShardSGD(head, lr=1.0)
    if discard == "autograd.grad":
        x = on_device(other.x, requires_grad=True)
        torch.autograd.grad(head(x, on_device(other.y)), x)
    else:
        backward(head, other)
        (head if discard == "head" else optimizer).zero_grad()
    backward(head, problem)
    optimizer.step()
    assert_close(problem.weight - head.get_weight(), dense(problem, **ARCFACE).weight)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_grad_scaler_unscales_and_skips_overflows(optimizer, unscale, engine):
    problem, (kind, _, arguments) = make_problem(9, 20, 16), OPTIMIZERS[optimizer]
    heads = [make_head(problem, engine=engine, **ARCFACE) for _ in range(2)]
    plain, scaled = (kind(head, **arguments) for head in heads)
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=2.0**16)
    x, y = on_device(problem.x), on_device(problem.y)
    for overflow in (True, False, True, False):
        with torch.autocast(DEVICE.type, torch.float16):
            losses = [head(x, y) for head in heads]
        scaler.scale(losses[1] * (float("inf") if overflow else 1)).backward()
        if unscale:
            scaler.unscale_(scaled)
        scaler.step(scaled)
        scaler.update()
        if not overflow:
            losses[0].backward()
            plain.step()
    assert scaler.get_scale() == 2.0**14
    assert_close(*(head.get_weight() - problem.weight for head in heads), 1e-5)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("sample_rate", [1.0, 0.5])
@pytest.mark.parametrize("label", [20, -1, 2.5])
def test_a_bad_label_changes_nothing_and_raises_by_the_next_step(
    label, sample_rate, engine, labels_checked_late
):
    problem = make_problem(9, 20, 16)
    head = make_head(problem, engine=engine, sample_rate=sample_rate, **ARCFACE)
    optimizer = ShardSGD(head, lr=0.1, momentum=0.9, weight_decay=0.1)
    backward(head, problem)
    optimizer.step()
    before = head.get_weight(), optimizer.state[head.weight]["momentum_buffer"].clone()
    losses, x_gradient = backward(head, problem._replace(y=np.append(problem.y[:8], label)))
    optimizer.step()
    assert losses.isnan().all()
    assert x_gradient.isfinite().all()
    with pytest.raises(ValueError, match=f"label {label} in row 8"):
        backward(head, problem)
    np.testing.assert_array_equal(head.get_weight(), before[0])
    assert torch.equal(optimizer.state[head.weight]["momentum_buffer"], before[1])
    backward(head, problem)
    optimizer.step()
    assert not np.array_equal(head.get_weight(), before[0])


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_state_dict_resumes(optimizer):
    problem, (kind, _, arguments) = make_problem(9, 20, 16), OPTIMIZERS[optimizer]
    heads = [make_head(problem, **ARCFACE) for _ in range(2)]
    first, second = (kind(head, **arguments) for head in heads)
    backward(heads[0], problem)
    first.step()
    heads[1].load_state_dict(heads[0].state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for head, stepper in zip(heads, (first, second)):
        backward(head, problem)
        stepper.step()
    assert torch.equal(heads[0].weight, heads[1].weight)


@pytest.mark.filterwarnings("ignore:something needed the elements")
@pytest.mark.parametrize("ours_first", [False, True])
@pytest.mark.parametrize("shared", ["head", "trunk"])
def test_no_parameter_is_stepped_twice(shared, ours_first):
    model = Model()
    dense = Dense(model).train([0])
    other = torch.optim.SGD([torch.zeros(1, requires_grad=True)], **SGD)
    ours = ShardSGD(model if shared == "trunk" else model.head, **SGD)
    other.step()
    other.add_param_group({"params": (model.trunk if shared == "trunk" else model).parameters()})
    first, second = (ours, other) if ours_first else (other, ours)
    train(model, [first], [0])
    with pytest.raises(ValueError, match=r"SGD and \w*SGD hold the same parameters"):
        second.step()
    place = 4 if shared == "head" else 0
    found, expected, start = (a[place] for a in (arrays_of(model), dense.arrays, dense.first))
    assert_close(found - start, expected - start, 2e-4)
    # They may take turns.
    train(model, [second], [1])


@pytest.mark.parametrize("same_groups", [False, True])
def test_an_optimizer_may_wrap_a_shard_optimizer(same_groups):
    class Wrapper(torch.optim.Optimizer):
        def step(self):
            inner.step()

    model = Model()
    dense, inner = Dense(model), ShardSGD(model, **SGD)
    wrapper = Wrapper(inner.param_groups if same_groups else model.parameters(), {})
    if not same_groups:
        wrapper.inner = inner
    train(model, [wrapper], range(2))
    dense.train(range(2)).assert_equals(model)


def test_parameters_without_a_head_are_refused():
    with pytest.raises(TypeError, match="no ShardedSoftmaxHead"):
        ShardSGD(torch.nn.Linear(2, 2), lr=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("sample_rate", [1.0, 0.001])
def test_a_step_does_not_wait_for_the_gpu(sample_rate, engine):
    problem = make_problem(64, 5000, 64)
    head = make_head(problem, engine=engine, sample_rate=sample_rate, **ARCFACE)
    optimizer = ShardSGD(head, lr=0.1, momentum=0.9)
    x, y = on_device(problem.x, requires_grad=True), on_device(problem.y)
    try:
        for mode in ("default", *["error"] * 6):
            torch.cuda.set_sync_debug_mode(mode)
            with torch.autocast("cuda", torch.bfloat16):
                head(x, y).backward()
            clip_grad_norm_(head, 1.0)
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not np.array_equal(head.get_weight(), problem.weight)


@pytest.mark.parametrize(
    ("kind", "option"), [(ShardSGD, "maximize"), (ShardSGD, "dampening"), (ShardAdamW, "amsgrad")]
)
def test_a_groups_option_that_it_lacks_is_refused(kind, option):
    problem = make_problem(4, 10, 16)
    head = make_head(problem)
    optimizer = kind([{"params": head.parameters(), option: True}], lr=0.1)
    backward(head, problem)
    with pytest.raises(ValueError, match=f"has no {option}"):
        optimizer.step()
    np.testing.assert_array_equal(head.get_weight(), problem.weight)
