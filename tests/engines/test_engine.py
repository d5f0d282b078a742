"""The Triton engine. Its interpreter's bfloat16 products are wrong, so those need a GPU."""

import numpy as np
import pytest
import torch

from mpsoftmax.engines.triton import engine
from mpsoftmax.engines.triton.tile_sums import join_tiles
from mpsoftmax.torch import ArcFace, ShardSGD
from tests.reference import (
    SETTINGS,
    assert_close,
    dense,
    error,
    loss_of_several,
    make_problem,
    with_labels,
)
from tests.torch.harness import DEVICE, ENGINES, backward, make_head, on_device, run

ARCFACE = SETTINGS["arcface"]
BFLOAT16 = pytest.param(torch.bfloat16, marks=pytest.mark.gpu)


@pytest.mark.parametrize("name", ["arcface", "bias"])
@pytest.mark.parametrize(
    "shape",
    [(4, 3, 3), (131, 70, 37), (17, 70, 600), pytest.param((2100, 70, 37), marks=pytest.mark.gpu)],
    ids=str,
)
def test_float32_at_any_size(shape, name):
    batch, classes, width = shape
    problem = make_problem(batch, classes, width, **SETTINGS[name])
    outcome = run(problem, late=name == "arcface", engine="triton", **SETTINGS[name])
    assert_close(outcome, dense(problem, **SETTINGS[name]))


@pytest.mark.parametrize("dtype", [BFLOAT16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["arcface", "bias-smoothed-ignored"])
@pytest.mark.parametrize(
    "shape", [(35, 150, 37), pytest.param((2200, 20_011, 512), marks=pytest.mark.gpu)], ids=str
)
def test_half_precision_is_within_twice_the_plain_error(shape, name, dtype, tiling, monkeypatch):
    monkeypatch.setattr(engine, "WORKSPACE_BYTES", shape[0] * shape[1])
    options = SETTINGS[name]
    problem = make_problem(*shape, **options)
    problem = problem._replace(x=problem.x / shape[2] ** 0.5)
    exact = dense(problem, device=DEVICE, **options)
    with torch.autocast(DEVICE.type, dtype):
        plain = dense(problem, dtype=torch.float32, device=DEVICE, **options)
        outcome = run(problem, late=True, engine="triton", **options)
    for ours, theirs, expected in zip(outcome, plain, exact):
        assert expected is None or error(ours, expected) < 2 * error(theirs, expected)


@pytest.mark.parametrize("engine_name", ENGINES)
def test_shifts_that_differ_between_tiles_and_blocks(engine_name, monkeypatch):
    monkeypatch.setattr(engine, "WORKSPACE_BYTES", 2**16)
    problem = make_problem(9, 600, 16, bias=True)
    problem.bias[:] = np.linspace(-70, 100, 600)
    problem.bias[450:] -= 200
    outcomes = [run(problem, engine=engine_name, bias=True, memory_budget=b) for b in (None, 0)]
    assert_close(outcomes[0], dense(problem))
    np.testing.assert_equal(*map(tuple, outcomes))


def test_shifts_that_rise_in_another_block_for_each_row(short_blocks):
    problem = make_problem(4, 30, 16, bias=True)
    problem.x[:, :4], problem.weight[:, :4] = np.eye(4), 0
    problem.weight[[0, 9, 17, 29], range(4)] = 40
    assert_close(run(problem, engine="triton", bias=True), dense(problem))


def test_hundreds_of_tiles_join_under_one_shift():
    generator = np.random.default_rng(0)
    values, shifts = generator.random((150, 2, 3)), generator.integers(-2, 2, (150, 3))
    shifts[140, 0], least = 5, np.array([0, 0, 9])
    arrays = (values.reshape(-1, 3).repeat(8, 0), values.sum(1) * 8, shifts, least)
    joined = join_tiles(*(torch.tensor(a, device=DEVICE).float() for a in arrays), 16)
    assert joined.shift.tolist() == [5, 1, 9]
    expected = (values * np.exp(shifts - [5, 1, 9])[:, None]).reshape(-1, 3).repeat(8, 0)
    for row in range(3):
        assert_close(joined.values[:, row], expected[:, row])
        assert_close(joined.total[row], expected[:, row].sum())


def write_by_another_optimizer(head, weight):
    # Two optimizers may not step after the same call.
    backward(head, make_problem(9, 40, 16))
    head.weight.grad = head.weight.detach() - weight
    torch.optim.SGD([head.weight], lr=1.0, fused=True).step()
    head.weight.grad = None


WRITES = {
    "load_state_dict": lambda head, w: head.load_state_dict({**head.state_dict(), "weight": w}),
    "set_weight": lambda head, w: head.set_weight(w),
    "data.copy_": lambda head, w: head.weight.data.copy_(w),
    "data=": lambda head, w: setattr(head.weight, "data", w),
    "fused optimizer": write_by_another_optimizer,
}


@pytest.fixture
def copies(monkeypatch):
    """Grows each time that the weight is narrowed in a pass of its own."""
    made = []
    monkeypatch.setattr("mpsoftmax.torch.step.graphs.LAUNCH_BOUND", 0)
    monkeypatch.setattr(
        engine.class_rows.operand, "pre_run_hooks", [lambda *a, **k: made.append(1)]
    )
    return made


@pytest.mark.parametrize("use", ["several labels", "accumulation", "validation"])
def test_reading_the_weight_keeps_the_half_precision_copy(use, copies):
    problem = make_problem(9, 40, 16)
    head = make_head(problem, engine="triton", compute_dtype="float16", **ARCFACE)
    optimizer = ShardSGD(head, lr=0.01)
    backward(head, problem)
    optimizer.step()
    for _ in range(2):
        if use == "several labels":
            backward(head, with_labels(problem, 3), loss_of_several)
        elif use == "accumulation":
            backward(head, problem)
        else:
            with torch.inference_mode():
                head(on_device(problem.x), on_device(problem.y))
        backward(head, problem)
        optimizer.step()
    assert len(copies) == 1


@pytest.mark.parametrize("write", WRITES)
def test_the_half_precision_copy_is_reused_but_never_stale(write, copies, monkeypatch):
    if write == "fused optimizer":  # As on a GPU, where its kernel leaves no trace.
        monkeypatch.setattr("mpsoftmax.torch.compat.watch_writes", lambda _: lambda _: True)
    problem = make_problem(9, 40, 16)
    x, y = on_device(problem.x), on_device(problem.y)
    options = {"engine": "triton", "compute_dtype": "float16", **ARCFACE}
    head = make_head(problem, **options)
    optimizer = ShardSGD(head, lr=0.01)
    for _ in range(3):
        backward(head, problem)
        optimizer.step()
    head.predict(x)
    assert len(copies) == 1
    head.label_rank(x, y)  # It narrows the labels' rows by themselves.
    losses = backward(head, problem)[0]
    assert len(copies) == 2
    fresh = make_head(problem._replace(weight=head.get_weight()), **options)
    assert_close(losses, backward(fresh, problem)[0], 1e-6)

    # Each has a write of its own, since the first to notice one drops the copy for both.
    for read in (lambda h: backward(h, problem)[0], lambda h: h.predict(x)[1]):
        optimizer.step()
        WRITES[write](head, torch.randn_like(head.weight))
        found = read(head)
        fresh.set_weight(head.get_weight())
        assert torch.equal(found, read(fresh))
    assert torch.equal(backward(head, problem)[0], backward(fresh, problem)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("engine_name", ENGINES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_labels_repeated_thousands_of_times_give_the_same_bits(dtype, engine_name):
    problem = make_problem(8192, 5000, 512)
    problem = problem._replace(y=np.random.default_rng(0).choice([3, 700, 4999], 8192))
    head = make_head(problem, margin=ArcFace(), engine=engine_name, compute_dtype=dtype)
    x, y = (
        torch.tensor(problem.x, device=DEVICE, requires_grad=True),
        torch.tensor(problem.y).cuda(),
    )
    first = torch.autograd.grad(head(x, y), [x, head.weight])
    assert all(gradient.isfinite().all() and gradient.any() for gradient in first)
    for _ in range(200):
        assert all(map(torch.equal, first, torch.autograd.grad(head(x, y), [x, head.weight])))


@pytest.mark.parametrize("engine_name", ENGINES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("classes", [10_000, 100_000, 1_000_000])
def test_half_precision_inputs_are_summed_in_float32(classes, dtype, engine_name):
    if (
        engine_name == "triton"
        and DEVICE.type == "cpu"
        and (dtype, classes) != (torch.float16, 10_000)
    ):
        pytest.skip("needs a CUDA device")
    problem = make_problem(4, classes, 16)
    x, weight = (torch.tensor(a).to(dtype) for a in (problem.x / 8, problem.weight))
    problem = problem._replace(x=x.float().numpy(), weight=weight.float().numpy())
    head, x = make_head(problem, engine=engine_name), x.to(DEVICE).requires_grad_()
    losses = head(x, torch.tensor(problem.y, device=DEVICE), "none")
    losses.backward(torch.tensor(problem.upstream, device=DEVICE))
    expected = dense(problem, device=DEVICE)
    assert_close(losses, expected.losses, 1e-5)
    assert_close(x.grad, expected.x, torch.finfo(dtype).eps)
    others = np.setdiff1d(np.arange(classes), problem.y)
    assert_close(head.weight.grad[others], expected.weight[others], torch.finfo(dtype).eps)
