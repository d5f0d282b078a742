import gc

import pytest
import torch

from mpsoftmax.torch import ShardAdamW, ShardSGD, clip_grad_norm_
from mpsoftmax.torch.step import graphs
from tests import fake_graphs
from tests.reference import (
    MORE_SETTINGS,
    SETTINGS,
    assert_close,
    loss_of_several,
    make_problem,
    own_loss,
)
from tests.torch.harness import DEVICE, ENGINES, make_head, on_device

# Without a GPU, the graphs are `fake_graphs`, which cannot hold Triton's kernels.
REPLAYING_ENGINES = ["native", pytest.param("triton", marks=pytest.mark.gpu)]
LOSSES = {
    "mean": lambda head, x, y: head(x, y),
    "rows": lambda head, x, y: (head(x, y, "none") * x[:, 0].detach()).sum(),
    "scores": lambda head, x, y: own_loss(*head.scores(x, y)[:2]).mean(),
    "several": lambda head, x, y: loss_of_several(
        *head.scores(x, torch.stack([y, y // 2], 1))[:2]
    ).mean(),
}


@pytest.fixture
def replays(monkeypatch):
    """Each graph, as often as it was replayed."""
    if DEVICE.type == "cpu":
        fake_graphs.install_for_heads(monkeypatch.setattr)
    seen, stock = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: seen.append(g) or stock(g))
    return seen


def train(name, kind, loss_of=LOSSES["mean"], **options):
    """Every loss and gradient of a run with all that may happen between replays."""
    problem = make_problem(13, 300, 16, **SETTINGS[name])
    head = make_head(problem, seed=0, compute_dtype="bfloat16", **SETTINGS[name], **options)
    optimizer = ShardSGD(head, 0.1, 0.9, 0.01) if kind is ShardSGD else ShardAdamW(head)
    results = []
    for step in range(22):
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + step)
        for number in range(2 if step == 8 else 1):
            batch = make_problem(13 if step < 15 else 7, 300, 16, seed=step + 99 * number)
            x = on_device(batch.x, requires_grad=True)
            loss = loss_of(head, x, on_device(batch.y + (300 if step == 12 else 0)))
            (loss * (step + 1)).backward()
            results += [a.nan_to_num() if step == 12 else a for a in (loss.detach(), x.grad)]
        if step == 9:
            results.append(clip_grad_norm_(head, 0.1))
        optimizer.step()
        if step == 10:
            head.weight.data.mul_(-1)
        if step == 12:
            with pytest.raises(ValueError, match="label 599"):
                head(x, on_device(batch.y))
    return [*results, *head.state_dict().values()]


def assert_same_bits_without_graphs(run, replayed, monkeypatch):
    monkeypatch.setattr(graphs, "LAUNCH_BOUND", 0)
    for ours, expected in zip(replayed, run(), strict=True):
        assert torch.equal(ours, expected)


@pytest.mark.parametrize("engine", REPLAYING_ENGINES)
@pytest.mark.parametrize(
    ("name", "kind", "options", "loss"),
    [
        ("arcface", ShardSGD, {}, "mean"),
        ("arcface", ShardSGD, {}, "scores"),
        ("adaface", ShardAdamW, {"sample_rate": 0.2}, "mean"),
        ("bias-smoothed-ignored", ShardSGD, {"sample_rate": 0.02}, "mean"),
        ("bias-smoothed-ignored", ShardSGD, {}, "rows"),
        ("arcface", ShardSGD, {"gradient_samples": 3}, "several"),
    ],
)
def test_graphs_give_the_same_bits(name, kind, options, loss, engine, replays, monkeypatch):
    def run():
        return train(name, kind, LOSSES[loss], engine=engine, **options)

    replayed = run()
    # Both passes and the step, for each of two batch sizes.
    assert len(set(replays)) == 6
    assert_same_bits_without_graphs(run, replayed, monkeypatch)


def backward_twice(head, optimizer, x, y):
    loss = head(x, y)
    (loss * 2).backward(retain_graph=True)
    (loss * 3).backward()


def embeddings_gradient_first(head, optimizer, x, y):
    loss = head(x, y)
    (first,) = torch.autograd.grad(loss * 2, x, retain_graph=True)
    (loss * 3).backward()
    x.grad += first


def two_calls_in_one_backward(head, optimizer, x, y):
    (head(x, y) * 2 + head(x * x, y) * 3).backward()


def later_call_goes_back_first(head, optimizer, x, y):
    first, second = head(x, y), head(x * x, y)
    (second * 2).backward()
    (first * 3).backward()


def first_pass_discarded(head, optimizer, x, y):
    loss = head(x, y)
    (loss * 2).backward(retain_graph=True)
    optimizer.zero_grad()
    (loss * 3).backward()


def gradients_replaced(head, optimizer, x, y):
    head(x, y).backward()
    for parameter in optimizer.param_groups[0]["params"]:
        if parameter.grad is not None:
            parameter.grad = parameter.grad / 4


def only_another_calls_embeddings(head, optimizer, x, y):
    torch.autograd.grad(head(x * x, y), x)
    head(x, y).backward()


def no_pass_for_the_weight(head, optimizer, x, y):
    head(x, y).backward(inputs=[x])


def weights_gradient_asked_for(head, optimizer, x, y):
    (first,) = torch.autograd.grad(head(x, y) * 2, head.weight)
    head(x * x, y).backward(inputs=[x, head.weight])
    head.weight.grad += first


def clipped(head, optimizer, x, y):
    head(x, y).backward()
    torch.nn.utils.clip_grad_norm_(head.parameters(), 0.1)


def overflow(head, optimizer, x, y):
    (head(x, y) * float("inf")).backward()
    assert not head.weight.grad.norm().isfinite()
    optimizer.zero_grad()
    x.grad.zero_()


@pytest.mark.filterwarnings("ignore:something needed the elements")
@pytest.mark.parametrize(
    "unusual",
    [
        backward_twice,
        embeddings_gradient_first,
        two_calls_in_one_backward,
        later_call_goes_back_first,
        first_pass_discarded,
        gradients_replaced,
        only_another_calls_embeddings,
        no_pass_for_the_weight,
        weights_gradient_asked_for,
        clipped,
        overflow,
    ],
)
def test_a_replay_never_overwrites_what_is_still_needed(unusual, replays, monkeypatch):
    def run():
        problem, results = make_problem(13, 300, 16), []
        head = make_head(problem, **SETTINGS["arcface"])
        optimizer = ShardSGD(head, 0.1, 0.9)
        for step in range(12):
            x = on_device(problem.x + step, requires_grad=True)
            if step in (8, 9):
                unusual(head, optimizer, x, on_device(problem.y))
            else:
                head(x, on_device(problem.y)).backward()
            optimizer.step()
            results += [x.grad, head.weight.detach().clone()]
        return results

    replayed = run()
    assert len(set(replays)) == 3
    assert_same_bits_without_graphs(run, replayed, monkeypatch)


@pytest.mark.gpu
def test_accumulating_on_another_stream_while_an_earlier_loss_lives():
    problem = make_problem(13, 300, 16)

    def train(stream):
        head = make_head(problem, fixed_batch=True, **SETTINGS["arcface"])
        optimizer, x, y = ShardSGD(head, 0.1), on_device(problem.x), on_device(problem.y)
        losses, busy = [head(x, y)], torch.ones(8192, 8192, device=DEVICE)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(6):
                for _ in range(2):
                    busy = busy @ busy / len(busy)
                    losses.append(head(x, y))
                    losses[-1].backward()
                    optimizer.param_groups[0]["params"][-1].grad.mul_(0.5)
                optimizer.step()
        stream.synchronize()
        return head.weight.detach()

    assert torch.equal(train(torch.cuda.Stream()), train(torch.cuda.current_stream()))


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("name", "kind", "sample_rate"),
    [("arcface", ShardSGD, 1.0), ("arcface", ShardSGD, 0.2), ("curricular", ShardAdamW, 0.2)],
)
def test_a_fixed_batch_step_inside_the_users_own_graph(name, kind, sample_rate, engine):
    options = (SETTINGS | MORE_SETTINGS)[name] | {"engine": engine, "sample_rate": sample_rate}
    problem = make_problem(13, 300, 16)

    def train(captured):
        head = make_head(problem, seed=0, compute_dtype="bfloat16", fixed_batch=True, **options)
        lr, results, graph = on_device(0.1), [], torch.cuda.CUDAGraph()
        optimizer = ShardSGD(head, lr, 0.9) if kind is ShardSGD else ShardAdamW(head, lr)
        x, y = on_device(problem.x, requires_grad=True), on_device(problem.y)

        def step():
            x.grad, loss = None, head(x, y)
            loss.backward()
            optimizer.step()
            return loss.detach()

        for number in range(8):
            batch = make_problem(13, 300, 16, seed=number)
            x.detach().copy_(on_device(batch.x)), y.copy_(on_device(batch.y))
            lr.fill_(0.1 / (1 + number))
            if captured and number == 2:
                with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                    loss = step()
            if captured and number >= 2:
                graph.replay()
            else:
                loss = step()
            results += [loss.clone(), x.grad.clone()]
        return [*results, head.eval()(x, y).detach(), *head.state_dict().values()]

    with torch.cuda.stream(torch.cuda.Stream()):
        for ours, expected in zip(train(True), train(False), strict=True):
            assert_close(ours, expected, 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fixed", "message"), [(False, "fixed_batch=True"), (True, "lr as a tensor")]
)
def test_a_capture_that_would_go_wrong_is_refused(fixed, message):
    problem = make_problem(13, 300, 16)
    head = make_head(problem, fixed_batch=fixed)
    optimizer, x, y = ShardSGD(head, 0.1), on_device(problem.x), on_device(problem.y)

    def step():
        head(x * 2, y).backward()
        optimizer.step()

    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        step()
        with (
            pytest.raises(ValueError, match=message),
            torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream),
        ):
            step()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("width", "weight_dtype"), [(16, "float32"), (512, "float32"), (512, "bfloat16")]
)
def test_graphs_read_the_half_precision_copy_but_never_a_stale_one(
    width, weight_dtype, monkeypatch
):
    from mpsoftmax.engines.triton import class_rows

    problem = make_problem(13, 300, width)
    options = SETTINGS["arcface"] | {"compute_dtype": "bfloat16", "weight_dtype": weight_dtype}
    head, copies = make_head(problem, **options), []
    optimizer, x, y = ShardSGD(head, 0.1), on_device(problem.x), on_device(problem.y)
    monkeypatch.setattr(class_rows.operand, "pre_run_hooks", [lambda *a, **k: copies.append(1)])
    for step in range(12):
        if step == 9:
            assert len(copies) == 1
            head.weight.data.mul_(-1)
        loss = head(x, y)
        if step >= 9:
            fresh = make_head(problem._replace(weight=head.get_weight()), **options)
            with torch.no_grad():
                assert torch.equal(loss, fresh(x, y))
        loss.backward()
        optimizer.step()


@pytest.mark.gpu
def test_a_head_goes_on_when_another_heads_graphs_are_freed(monkeypatch):
    problem = make_problem(128, 100_000, 512)

    def start():
        head = make_head(problem, compute_dtype="bfloat16", **SETTINGS["arcface"])
        return head, ShardSGD(head, 0.1, 0.9)

    def train(head, optimizer):
        for _ in range(8):
            x = on_device(problem.x, requires_grad=True)
            head(x, on_device(problem.y)).backward()
            optimizer.step()
        return [x.grad]

    def run():
        first, second = start(), start()
        train(*first), train(*second)
        del first
        gc.collect()
        # From PyTorch 2.12 on, freeing a graph does this.
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        return train(*second)

    assert_same_bits_without_graphs(run, run(), monkeypatch)
