import copy
import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mpsoftmax.torch import AdaFace, ArcFace, ShardedSoftmaxHead, ShardSGD
from tests.reference import SETTINGS, assert_close, dense, dense_losses, error, make_problem
from tests.torch.harness import DEVICE, ENGINES, backward, make_head, on_device, run

ARCFACE = SETTINGS["arcface"]


@pytest.mark.parametrize("late", [False, True], ids=["stored", "late"])
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", SETTINGS)
def test_matches_dense(name, engine, late, short_blocks):
    problem = make_problem(13, 20, 16, **SETTINGS[name])
    expected = dense(problem, **SETTINGS[name])
    assert_close(run(problem, late, engine=engine, **SETTINGS[name]), expected)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    batch=st.integers(4, 40),
    classes=st.integers(3, 3000),
    width=st.integers(4, 40),
    name=st.sampled_from(sorted(SETTINGS)),
    late=st.booleans(),
    budget=st.sampled_from([None, 0]),
)
def test_any_sizes(batch, classes, width, name, late, budget):
    problem = make_problem(batch, classes, width, **SETTINGS[name])
    outcome = run(problem, late, engine="native", memory_budget=budget, **SETTINGS[name])
    assert_close(outcome, dense(problem, **SETTINGS[name]))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_reductions_over_leading_axes_leave_out_ignored_rows(reduction):
    options = SETTINGS["bias-smoothed-ignored"]
    problem = make_problem(12, 30, 16, **options)
    head = make_head(problem, reduction=reduction, **options)
    x = on_device(problem.x.reshape(3, 4, 16), requires_grad=True)
    loss = head(x, on_device(problem.y.reshape(3, 4)))
    loss.sum().backward()
    factor = 1 / 9 if reduction == "mean" else 1
    expected = dense(problem._replace(upstream=np.full(12, factor)), **options)
    total = expected.losses.sum() * factor
    assert_close(loss, expected.losses.reshape(3, 4) if reduction == "none" else total)
    assert_close(x.grad, expected.x.reshape(3, 4, 16))
    assert_close(head.weight.grad, expected.weight)


def test_no_counted_rows_give_what_pytorch_gives():
    head = make_head(make_problem(4, 9, 16), ignore_index=-100)
    x = torch.ones(4, 16, device=DEVICE, requires_grad=True)
    labels = torch.full((4,), -100, device=DEVICE)
    loss = head(x, labels)
    loss.backward()
    assert loss.isnan()
    assert not x.grad.any()
    assert not head.weight.grad.any()
    assert head(x[:0], labels[:0], "sum") == 0
    assert head.predict(x[:0], 2)[0].shape == (0, 2)


@pytest.mark.parametrize("engine", ENGINES)
def test_frozen_parts_and_no_grad(engine):
    problem = make_problem(9, 20, 16)
    head, expected = make_head(problem, engine=engine, **ARCFACE), dense(problem, **ARCFACE)
    x, y = on_device(problem.x), on_device(problem.y)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_close(head(x, y, "none"), expected.losses)
    head(x, y, "none").backward(on_device(problem.upstream))
    assert_close(head.weight.grad, expected.weight)
    assert_close(backward(head.requires_grad_(False), problem)[1], expected.x)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 1e-2)])
def test_a_head_made_in_inference_mode_sees_a_write(dtype, tolerance, engine):
    problem = make_problem(9, 20, 16)
    changed = problem._replace(weight=problem.weight[::-1].copy())
    expected = [dense(each, **ARCFACE).losses for each in (problem, changed)]
    with torch.inference_mode():
        head = make_head(problem, engine=engine, compute_dtype=dtype, **ARCFACE)
        x, y = on_device(problem.x), on_device(problem.y)
        assert_close(head(x, y, "none"), expected[0], tolerance)
        head.weight.copy_(on_device(changed.weight))
        assert_close(head(x, y, "none"), expected[1], tolerance)


def test_a_second_backward_pass_recomputes():
    problem = make_problem(9, 20, 16)
    head = make_head(problem, **ARCFACE)
    losses = head(on_device(problem.x), on_device(problem.y), "none")
    for _ in range(2):
        losses.backward(on_device(problem.upstream), retain_graph=True)
    assert_close(head.weight.grad, 2 * dense(problem, **ARCFACE).weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["arcface", "bias"])
def test_autocast_sets_the_products_type(name, dtype):
    problem, options = make_problem(33, 500, 64, **SETTINGS[name]), SETTINGS[name]
    with torch.autocast(DEVICE.type, dtype):
        ours, plain = (
            run(problem, **options),
            dense(problem, dtype=torch.float32, device=DEVICE, **options),
        )
    np.testing.assert_equal(tuple(ours), tuple(run(problem, compute_dtype=dtype, **options)))
    for mine, theirs, exact in zip(ours[:3], plain, dense(problem, **options)):
        assert 1e-6 < error(mine, exact) < 2 * error(theirs, exact)


def test_inside_a_compiled_model():
    problem = make_problem(9, 20, 16)
    head = make_head(problem, **ARCFACE)
    optimizer = ShardSGD(head, lr=1.0)
    model = torch.compile(lambda x, y: head(x * 2, y, "sum") / 2, backend="aot_eager")
    x = on_device(problem.x, requires_grad=True)
    model(x, on_device(problem.y)).backward()
    optimizer.step()
    expected = dense(problem._replace(upstream=np.full(9, 0.5)), **ARCFACE)
    assert_close(x.grad, expected.x)
    assert_close(problem.weight - head.get_weight(), expected.weight)


def test_any_torch_optimizer():
    problem = make_problem(9, 20, 16)
    head, weight = (
        make_head(problem, **ARCFACE),
        torch.tensor(problem.weight).double().requires_grad_(),
    )
    optimizers = [torch.optim.RMSprop(p, eps=1e-3) for p in (head.parameters(), [weight])]
    for _ in range(3):
        head(on_device(problem.x), on_device(problem.y)).backward()
        x, y = torch.tensor(problem.x).double(), torch.tensor(problem.y)
        dense_losses(x, y, weight, **ARCFACE).mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(head.get_weight() - problem.weight, weight.detach().numpy() - problem.weight)


@pytest.mark.parametrize("engine", ENGINES)
def test_predict(engine, short_blocks):
    problem = make_problem(6, 23, 16, bias=True)
    head = make_head(problem, bias=True, engine=engine)
    classes, scores = head.predict(on_device(problem.x.reshape(2, 3, 16)), k=9)
    logits = (problem.x.astype(float) @ problem.weight.T + problem.bias).reshape(2, 3, 23)
    assert classes.tolist() == np.argsort(-logits)[..., :9].tolist()
    assert_close(scores, -np.sort(-logits)[..., :9])


def test_default_weights_follow_the_seed():
    def weights(**options):
        return ShardedSoftmaxHead(3000, 100, **options).get_weight()

    assert weights(seed=1).std() == pytest.approx(0.01, rel=0.01)
    assert not np.array_equal(weights(), weights())
    drawn = [(torch.manual_seed(5), weights())[1] for _ in range(2)]
    np.testing.assert_array_equal(*drawn)


def test_state_dict_copies_and_casts():
    problem = make_problem(9, 20, 16)
    head = make_head(problem, margin=AdaFace())
    optimizer = ShardSGD(head, lr=0.1)
    backward(head, problem)
    optimizer.step()
    assert list(head.state_dict()) == ["weight", "class_range", "norm_statistics"]
    buffer, other = io.BytesIO(), make_head(problem, margin=AdaFace())
    other.load_state_dict(head.state_dict())
    torch.save(head, buffer)
    buffer.seek(0)
    twins = [other, copy.deepcopy(head).half(), torch.load(buffer, weights_only=False)]
    losses = backward(head, problem)[0]
    for twin in twins:
        assert torch.equal(backward(twin, problem)[0], losses)
        assert twin.weight.grad.dtype == torch.float32
    with pytest.raises(ValueError, match=r"holds classes \[20, 40\]"):
        head.load_state_dict({**head.state_dict(), "class_range": torch.tensor([20, 40])})


def test_engine_is_triton_only_on_a_gpu(monkeypatch):
    head = ShardedSoftmaxHead(9, 4)
    assert head.engine == "native"
    assert head.to(DEVICE).engine == ("triton" if DEVICE.type == "cuda" else "native")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        ShardedSoftmaxHead(9, 4, engine="triton")(torch.ones(1, 4), torch.tensor([0]))


def test_needs_neither_mxnet_nor_triton():
    program = """
import sys
sys.modules["mxnet"] = sys.modules["triton"] = None
import mpsoftmax
assert "torch" not in sys.modules
import torch, mpsoftmax.torch as mp
head = mp.ShardedSoftmaxHead(9, 4, margin=mpsoftmax.ArcFace())
optimizer, before = mp.ShardSGD(head, 0.1), head.get_weight()
head(torch.ones(1, 4), torch.tensor([0])).backward()
optimizer.step()
assert (head.get_weight() != before).any()
"""
    child = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr


@pytest.mark.parametrize(
    ("x", "y", "kind", "message"),
    [
        (np.ones((2, 16)), [0, 300], ValueError, "label 300 in row 1"),
        (np.ones((2, 16)), [-1, 0], ValueError, "label -1 in row 0"),
        (np.ones((2, 16)), [0, 1.5], ValueError, "label 1.5 in row 1"),
        (np.ones((2, 16)), np.zeros(2, "uint8"), TypeError, "uint8 labels hold at most 256"),
        (np.ones((2, 16)), [True, False], TypeError, "not bool"),
        (np.ones((2, 15)), [0, 1], ValueError, r"\(rows, 16\), not \(2, 15\)"),
        (np.ones((2, 16)), [0, 1, 2], ValueError, r"not \(3,\)"),
        (np.ones((2, 16), int), [0, 1], TypeError, "not int64"),
    ],
)
def test_bad_input(x, y, kind, message):
    with pytest.raises(kind, match=message):
        ShardedSoftmaxHead(300, 16, margin=ArcFace()).to(DEVICE)(on_device(x), on_device(y))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["bias", "adaface"])
@pytest.mark.parametrize("label", [300, -(2**63), 2**40, float("nan")])
def test_a_bad_label_on_a_gpu_raises_from_its_own_call(label, name, engine, monkeypatch):
    monkeypatch.setattr("mpsoftmax.torch.step.device_checks.reading_waits", lambda _: True)
    problem = make_problem(3, 300, 16, **SETTINGS[name])
    head = make_head(problem, engine=engine, sample_rate=0.2, **SETTINGS[name])
    before = {key: value.clone() for key, value in head.state_dict().items()}
    with pytest.raises(ValueError, match=f"label {label} in row 1"):
        head(on_device(problem.x), on_device(np.array([0, label, 7])))
    torch.testing.assert_close(dict(head.state_dict()), before, rtol=0, atol=0)


def test_input_on_another_device():
    with pytest.raises(ValueError, match="embeddings are on meta"):
        ShardedSoftmaxHead(9, 4)(torch.ones(1, 4, device="meta"), torch.tensor([0]))
