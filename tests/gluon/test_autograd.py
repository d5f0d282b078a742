"""Whatever Gluon users do with a per-sample loss."""

import copy

import numpy as np
import pytest

from tests.gluon.harness import (
    ENGINES,
    ShardedTrainer,
    backward,
    cpus,
    joined,
    make_head,
    mx,
    split,
    stored_gradient,
)
from tests.reference import SETTINGS, assert_close, dense, make_problem

ARCFACE, CTX = SETTINGS["arcface"], cpus(3)
FIRST = make_problem(10, 31, 16)
SECOND = make_problem(7, 31, 16, seed=1)._replace(weight=FIRST.weight)


@pytest.fixture(params=ENGINES)
def head(request):
    return make_head(FIRST, CTX, engine=request.param, **ARCFACE)


def applied_gradient(head):
    before = head.get_weight()
    ShardedTrainer(head, "sgd", {"learning_rate": 1.0}).step(1)
    return before - head.get_weight()


def leaves(problem, grad_req="write"):
    xs = split(problem.x, CTX)
    for x in xs:
        x.attach_grad(grad_req)
    return xs


def weighted(head, problem, xs):
    losses = head(xs, split(problem.y, CTX))
    return [loss * factor for loss, factor in zip(losses, split(problem.upstream, CTX))]


def test_masked_and_added_to_another_loss_with_a_backward_per_device(head):
    problem = FIRST._replace(upstream=FIRST.upstream * (np.arange(10) % 3 > 0))
    xs = leaves(problem)
    with mx.autograd.record():
        totals = [a.sum() + (x * x).sum() for a, x in zip(weighted(head, problem, xs), xs)]
    for total in totals:
        total.backward()
    expected = dense(problem, **ARCFACE)
    assert_close(joined([x.grad for x in xs]), expected.x + 2 * problem.x)
    assert_close(applied_gradient(head), expected.weight)


def test_backward_on_one_device_only(head):
    backward(head, SECOND, CTX)
    with mx.autograd.record():
        weighted(head, FIRST, leaves(FIRST))[0].backward()
    only = FIRST._replace(upstream=FIRST.upstream * (np.arange(10) < 4))
    assert_close(applied_gradient(head), dense(only, **ARCFACE).weight)


def test_reading_the_gradient_between_the_devices_backward_passes():
    head = make_head(FIRST, CTX, **ARCFACE)
    with mx.autograd.record():
        losses = weighted(head, FIRST, leaves(FIRST))
    for loss in losses:
        loss.backward()
        gradient = stored_gradient(head)
    assert_close(gradient, dense(FIRST, **ARCFACE).weight)


def test_write_keeps_only_the_last_backward_pass(head):
    backward(head, FIRST, CTX)
    backward(head, SECOND, CTX)
    assert_close(applied_gradient(head), dense(SECOND, **ARCFACE).weight)


def test_two_calls_in_one_graph(head):
    with mx.autograd.record():
        losses = weighted(head, FIRST, leaves(FIRST)) + weighted(head, SECOND, leaves(SECOND))
    mx.autograd.backward(losses)
    expected = dense(FIRST, **ARCFACE).weight + dense(SECOND, **ARCFACE).weight
    assert_close(applied_gradient(head), expected)


def test_accumulation_over_changing_batch_sizes(head):
    head.collect_params().setattr("grad_req", "add")
    backward(head, SECOND, CTX)
    head.collect_params().zero_grad()
    xs = leaves(FIRST, "add")
    with mx.autograd.record():
        losses = weighted(head, FIRST, xs)
    mx.autograd.backward(losses, retain_graph=True)
    mx.autograd.backward(losses)
    backward(head, SECOND, CTX)
    first, second = dense(FIRST, **ARCFACE), dense(SECOND, **ARCFACE)
    assert_close(joined([x.grad for x in xs]), 2 * first.x)
    assert_close(applied_gradient(head), 2 * first.weight + second.weight)


def test_frozen_trunk(head):
    with mx.autograd.record():
        losses = weighted(head, FIRST, split(FIRST.x, CTX))
    mx.autograd.backward(losses)
    assert_close(applied_gradient(head), dense(FIRST, **ARCFACE).weight)


def test_frozen_head(head):
    head.collect_params().setattr("grad_req", "null")
    assert_close(backward(head, FIRST, CTX)[1], dense(FIRST, **ARCFACE).x)
    assert not applied_gradient(head).any()


@pytest.mark.parametrize("engine", ENGINES)
def test_frozen_weight_beside_a_trained_bias(engine):
    problem = make_problem(10, 31, 16, bias=True)
    head = make_head(problem, CTX, bias=True, engine=engine)
    head.collect_params(".*weight").setattr("grad_req", "null")
    backward(head, problem, CTX)
    assert not applied_gradient(head).any()
    assert_close(problem.bias - head.get_bias(), dense(problem).bias)


def test_an_evaluation_between_backward_and_step(head):
    backward(head, FIRST, CTX)
    losses = head(split(SECOND.x, CTX), split(SECOND.y, CTX))
    assert_close(joined(losses), dense(SECOND, **ARCFACE).losses)
    assert_close(applied_gradient(head), dense(FIRST, **ARCFACE).weight)


def test_a_penalty_on_the_weights_themselves():
    head = make_head(FIRST, CTX, **ARCFACE)
    with mx.autograd.record():
        penalties = [(p.data() ** 2).sum() for p in head.collect_params().values()]
        losses = weighted(head, FIRST, leaves(FIRST))
    mx.autograd.backward(losses + penalties)
    assert_close(applied_gradient(head), dense(FIRST, **ARCFACE).weight + 2 * FIRST.weight)


def test_a_step_without_backward_is_refused(head):
    backward(head, FIRST, CTX)
    trainer = ShardedTrainer(head, "sgd", {"learning_rate": 1.0, "wd": 0.1})
    trainer.step(1)
    before = head.get_weight()
    with pytest.raises(UserWarning, match="ignore_stale_grad"):
        trainer.step(1)
    trainer.step(1, ignore_stale_grad=True)
    np.testing.assert_array_equal(head.get_weight(), before)


@pytest.mark.parametrize("read_between", [False, True])
@pytest.mark.parametrize("last", [0, 1])
def test_write_keeps_only_the_last_backward_pass_of_two_waiting_calls(head, last, read_between):
    problems = [FIRST, SECOND]
    with mx.autograd.record():
        calls = [weighted(head, problem, leaves(problem)) for problem in problems]
    mx.autograd.backward(calls[1 - last])
    if read_between:
        head.get_weight()
    for loss in calls[last]:
        loss.backward()
    assert_close(applied_gradient(head), dense(problems[last], **ARCFACE).weight)


@pytest.mark.parametrize("sample_rate", [1, 0.5])
def test_gradient_arrays_fetched_before_the_loop_are_never_stale(sample_rate, samples):
    head = make_head(FIRST, CTX[:1], sample_rate=sample_rate, **ARCFACE)
    gradients = [parameter.grad() for parameter in head.collect_params().values()]
    for problem in (FIRST, SECOND):
        head.set_weight(FIRST.weight)
        backward(head, problem, CTX[:1])
        norm = mx.gluon.utils.clip_global_norm(gradients, 0.5)
        expected = dense(problem, rows=samples[-1] if samples else None, **ARCFACE).weight
        assert_close(norm, np.linalg.norm(expected))
        assert_close(copy.deepcopy(gradients[0]).asnumpy(), expected * 0.5 / norm)
        assert_close(applied_gradient(head), expected * 0.5 / norm)


def test_a_deep_copy_trains_apart_from_its_original(head):
    backward(head, SECOND, CTX)
    twin = copy.deepcopy(head)
    assert_close(backward(twin, FIRST, CTX)[1], dense(FIRST, **ARCFACE).x)
    assert_close(applied_gradient(twin), dense(FIRST, **ARCFACE).weight)
    assert_close(applied_gradient(head), dense(SECOND, **ARCFACE).weight)


@pytest.mark.parametrize("options", [{"sample_rate": 0.5}, SETTINGS["adaface"]], ids=str)
def test_a_deep_copy_of_a_parent_goes_on_as_the_original_does(options):
    parent = mx.gluon.nn.Sequential()
    parent.add(make_head(FIRST, CTX, **options))
    ShardedTrainer(parent, "sgd", skip_nonfinite=True)
    backward(parent[0], SECOND, CTX)
    heads = [copy.deepcopy(parent)[0], parent[0]]
    np.testing.assert_equal(*(backward(head, FIRST, CTX) for head in heads))
    np.testing.assert_equal(*(applied_gradient(head) for head in heads))


def test_an_abandoned_call_holds_up_no_later_step_of_the_stock_trainer(monkeypatch):
    monkeypatch.setattr("mpsoftmax.gluon.recording._MARKS", 3)
    head, batch = make_head(FIRST, CTX[:1], **ARCFACE), [mx.nd.array(a) for a in SECOND[:2]]
    trainer = mx.gluon.Trainer(head.collect_params(), "sgd", {"learning_rate": 1.0})
    with mx.autograd.record():
        head(*batch)
    for _ in range(5):
        head.set_weight(FIRST.weight)
        backward(head, FIRST, CTX[:1])
        trainer.step(1)
        assert_close(FIRST.weight - head.get_weight(), dense(FIRST, **ARCFACE).weight)
    with mx.autograd.record(), pytest.raises(ValueError, match="3 calls of the head"):
        for _ in range(3):
            head(*batch)
