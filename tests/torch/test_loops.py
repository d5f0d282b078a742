"""The head inside what people's training loops do: right, or an error that says what to do."""

import copy
import gc
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

from mpsoftmax.engines import choice
from mpsoftmax.torch import (
    AdaFace,
    ArcFace,
    CurricularFace,
    ShardAdamW,
    ShardedEmbedding,
    ShardSGD,
)
from tests.reference import SETTINGS, assert_close, dense, make_problem
from tests.torch.harness import DEVICE, backward, make_head, on_device

pytestmark = pytest.mark.filterwarnings("ignore:something needed the elements")
ARCFACE = SETTINGS["arcface"]
PROBLEM = make_problem(9, 40, 16)
GRADIENT = dense(PROBLEM, **ARCFACE).weight


@pytest.fixture
def head():
    return make_head(PROBLEM, **ARCFACE)


def loss_of(head, x=None):
    x = on_device(PROBLEM.x) if x is None else x
    return head(x, on_device(PROBLEM.y), "none") @ on_device(PROBLEM.upstream)


def assert_stepped_once(head):
    assert_close(PROBLEM.weight - head.get_weight(), GRADIENT)


@pytest.mark.parametrize("deferred", [False, True], ids=["stored", "deferred"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"margin": ArcFace(), "sample_rate": 0.4},
        {"margin": AdaFace(h=3.0)},
        {"margin": CurricularFace(), "sample_rate": 0.4, "fixed_batch": True},
    ],
    ids=["sampled", "adaface", "curricular"],
)
def test_activation_checkpointing_changes_nothing(options, reentrant, deferred):
    def train(wrap):
        head, results = make_head(PROBLEM, seed=0, **options), []
        optimizer = ShardSGD(head, 0.1) if deferred else torch.optim.SGD(head.parameters(), 0.1)
        for together in (True, False):
            # Two views with the same labels, whose backward passes come in either order.
            xs = [on_device(PROBLEM.x + shift, requires_grad=True) for shift in (0, 1)]
            losses = [wrap(lambda x: loss_of(head, x.tanh()).sqrt(), x) for x in xs]
            for loss in [sum(losses)] if together else losses:
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            results += [*(x.grad for x in xs), *(t.clone() for t in head.state_dict().values())]
        return results

    plain = train(lambda function, x: function(x))
    checkpointed = train(lambda function, x: checkpoint(function, x, use_reentrant=reentrant))
    for ours, expected in zip(checkpointed, plain, strict=True):
        assert_close(ours, expected, 1e-6)


@pytest.mark.parametrize("fused", [False, True])
def test_another_optimizer_may_take_over(head, fused):
    _old, new = ShardSGD(head, 1.0), torch.optim.SGD(head.parameters(), 1.0, fused=fused)
    for _ in range(2):
        head.set_weight(PROBLEM.weight)
        loss_of(head).backward()
        new.step()
        new.zero_grad()
        assert_stepped_once(head)


def test_the_first_of_two_optimizers_trains(head):
    first, _second = ShardSGD(head, 1.0), ShardAdamW(head)
    loss_of(head).backward()
    first.step()
    assert_stepped_once(head)


def test_backward_with_inputs_reaches_the_head_only_if_asked(head):
    optimizer, x = ShardSGD(head, 1.0), on_device(PROBLEM.x, requires_grad=True)
    loss_of(head, x).backward(inputs=[x])
    loss_of(head, x).backward(inputs=list(head.parameters()))
    optimizer.step()
    assert_stepped_once(head)
    head.set_weight(PROBLEM.weight)
    assert_close(torch.autograd.grad(loss_of(head), head.weight)[0], GRADIENT)
    assert head.weight.grad is None


CHANGES = {
    "in place": lambda weight: weight.detach().add_(0.01),
    "one element through data": lambda weight: weight.data[7, 3].add_(0.01),
    "without a version": lambda weight: torch.from_dlpack(weight.detach()).add_(0.01),
    "data assigned": lambda weight: setattr(weight, "data", weight.data + 0.01),
}


@pytest.mark.parametrize("on_gpu", [False, True], ids=["checked at once", "checked later"])
@pytest.mark.parametrize("change", CHANGES)
def test_weights_changed_before_the_step_raise_and_stay(head, change, on_gpu, monkeypatch):
    monkeypatch.setattr("mpsoftmax.torch.step.device_checks.reading_waits", lambda _: on_gpu)
    optimizer = ShardSGD(head, 1.0, weight_decay=0.1)
    loss_of(head).backward()
    CHANGES[change](head.weight)
    before = head.get_weight()
    with pytest.raises(ValueError, match="weight changed between"):
        optimizer.step()
        head.get_weight()  # A GPU must have got that far.
        loss_of(head)
    np.testing.assert_array_equal(head.get_weight(), before)


def test_a_gradient_that_is_stored_first_survives_a_change_of_the_weight(head):
    optimizer = ShardSGD(head, 1.0)
    loss_of(head).backward()
    head.weight.grad.view(-1)
    head.weight.data[3] = 0
    optimizer.step()
    assert_close(head.get_weight()[3], -GRADIENT[3])


def test_a_gradient_moves_with_its_head(head):
    optimizer = ShardSGD(head, 1.0)
    loss_of(head).backward()
    assert head.to(DEVICE).half().weight.grad.value.stored is None
    head.cpu()
    optimizer.step()
    assert_stepped_once(head)


def test_a_head_with_a_gradient_is_freed():
    head = make_head(PROBLEM)
    optimizer = ShardSGD(head, 1.0)
    loss_of(head).backward()
    state = weakref.ref(head._state)
    del head, optimizer
    gc.collect()
    assert state() is None


def test_a_weight_changed_before_the_backward_pass_raises(head):
    loss = loss_of(head)
    head.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_functional_call_gets_an_ordinary_gradient(head):
    optimizer, weight = ShardSGD(head, 1.0), on_device(PROBLEM.weight * -1, requires_grad=True)
    loss_of(lambda *a: torch.func.functional_call(head, {"weight": weight}, a)).backward()
    assert_close(weight.grad, dense(PROBLEM._replace(weight=-PROBLEM.weight), **ARCFACE).weight)
    loss_of(head).backward()
    optimizer.step()
    assert_stepped_once(head)


def test_a_gradient_penalty_raises(head):
    x = on_device(PROBLEM.x, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss_of(head, x), x, create_graph=True)


def test_an_averaged_embedding_follows_its_head_or_raises(head):
    tokens, trunk = on_device([3, 5]), torch.nn.Sequential(ShardedEmbedding(head))
    with pytest.raises(ValueError, match="copied without its head"):
        AveragedModel(trunk)(tokens)
    model = torch.nn.ModuleList([trunk, head])
    averaged = AveragedModel(model)
    for factor in (1, 3):
        head.set_weight(PROBLEM.weight * factor)
        averaged.update_parameters(model)
    for each in (averaged, copy.deepcopy(averaged)):
        assert_close(each.module[0](tokens), 2 * PROBLEM.weight[[3, 5]])


def test_a_deep_copy_of_head_and_optimizer_trains_apart(head):
    optimizer = ShardSGD(head, 0.1, momentum=0.9)
    loss_of(head).backward()
    optimizer.step()
    twins = [(head, optimizer), copy.deepcopy((head, optimizer))]
    before = head.get_weight()
    for each, stepper in twins:
        np.testing.assert_array_equal(each.get_weight(), before)
        loss_of(each).backward()
        stepper.step()
    assert torch.equal(head.weight, twins[1][0].weight)
    assert (head.get_weight() != before).any()


def test_accumulation_takes_a_fixed_number_of_operators_a_pass(head):
    class Counter(torch.utils._python_dispatch.TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += 1
            return function(*args, **(kwargs or {}))

    head, counts = make_head(PROBLEM, engine="native", memory_budget=2**20, **ARCFACE), []
    optimizer = ShardSGD(head, 1 / 12)
    for _ in range(12):
        with Counter() as counter:
            loss_of(head).backward()
        counts.append(counter.count)
    optimizer.step()
    assert counts[3] == counts[-1]
    assert_stepped_once(head)


@pytest.mark.parametrize("missing", ["compiler", "headers"])
def test_auto_says_once_why_it_is_native_without_build_tools(missing, monkeypatch, tmp_path):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    if missing == "compiler":
        monkeypatch.setenv("CC", str(tmp_path / "cc"))
    else:
        monkeypatch.setattr(choice.sysconfig, "get_path", lambda *_: str(tmp_path))
    monkeypatch.setattr(choice, "_build_obstacle", choice._build_obstacle.__wrapped__)
    with pytest.warns(UserWarning, match=missing) as said:
        assert [choice.engine_name("auto", torch.device("cuda")) for _ in "ab"] == ["native"] * 2
    assert len(said) == 1


@pytest.mark.gpu
def test_bfloat16_before_ampere_needs_no_wide_product(monkeypatch):
    from mpsoftmax.engines import tensor_ops

    head = make_head(PROBLEM, engine="native", compute_dtype="bfloat16", **ARCFACE)
    expected = backward(head, PROBLEM)[1]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    monkeypatch.setattr(tensor_ops, "_has_wide_product", tensor_ops._has_wide_product.__wrapped__)
    assert not tensor_ops._has_wide_product(DEVICE, torch.bfloat16)
    assert_close(backward(head, PROBLEM)[1], expected)


def test_a_fixed_batch_resumes_its_samples_and_evaluates_any_size(tmp_path, samples):
    heads = [make_head(PROBLEM, fixed_batch=True, sample_rate=0.4, **ARCFACE) for _ in "ab"]
    backward(heads[0], PROBLEM)
    heads[0].save(tmp_path)
    heads[1].load(tmp_path)
    for head in heads:
        assert_close(backward(head, PROBLEM)[1], dense(PROBLEM, rows=samples[-1], **ARCFACE).x)
    assert samples[0].tolist() != samples[1].tolist() == samples[2].tolist()
    x, y = on_device(PROBLEM.x[:4], requires_grad=True), on_device(PROBLEM.y[:4])
    with pytest.raises(ValueError, match=r"like the first, of 9 rows .* this one has 4 rows"):
        head(x, y, "none")
    assert head.predict(x)[0].shape == (4, 1)
    assert_close(head.eval()(x, y, "none"), dense(PROBLEM, **ARCFACE).losses[:4])


def test_a_head_pickled_by_the_first_release_still_trains():
    """The file is `torch.save(head)` of an ArcFace head with PROBLEM's weights."""
    path = Path(__file__).parents[1] / "fixtures" / "v1" / "torch" / "pickled_head.pt"
    head = torch.load(path, weights_only=False).to(DEVICE)
    optimizer = ShardSGD(head, 1.0)
    loss_of(head).backward()
    optimizer.step()
    assert_stepped_once(head)


@pytest.mark.gpu
def test_float16_products_while_pytorch_may_add_up_in_float16(monkeypatch):
    head = make_head(PROBLEM, compute_dtype="float16", **ARCFACE)
    expected = backward(head, PROBLEM)[1]
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    assert_close(backward(head, PROBLEM)[1], expected)
