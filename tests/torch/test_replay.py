import pytest
import torch

from mpsoftmax.torch import ShardAdamW, ShardSGD, clip_grad_norm_, replay
from tests.reference import MORE_SETTINGS, SETTINGS, assert_close, make_problem
from tests.torch.harness import ENGINES, make_head, on_device

pytestmark = pytest.mark.gpu


def train(name, kind, **options):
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
            loss = head(x, on_device(batch.y + (300 if step == 12 else 0)))
            (loss * (step + 1)).backward()
            results += [loss.detach().nan_to_num(), x.grad]
        if step == 9:
            results.append(clip_grad_norm_(head, 0.1))
        optimizer.step()
        if step == 10:
            head.weight.data.mul_(-1)
        if step == 12:
            with pytest.raises(ValueError, match="label 599"):
                head(x, on_device(batch.y))
    return [*results, *head.state_dict().values()]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("name", "kind", "sample_rate"),
    [
        ("arcface", ShardSGD, 1.0),
        ("adaface", ShardAdamW, 0.2),
        ("bias-smoothed-ignored", ShardSGD, 0.02),
    ],
)
def test_graphs_give_the_same_bits(name, kind, sample_rate, engine, monkeypatch):
    replays, stock = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(g) or stock(g))
    replayed = train(name, kind, sample_rate=sample_rate, engine=engine)
    assert len(set(replays)) == 4
    monkeypatch.setattr(replay, "LAUNCH_BOUND", 0)
    for ours, expected in zip(replayed, train(name, kind, sample_rate=sample_rate, engine=engine)):
        assert torch.equal(ours, expected)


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

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        step()
        with (
            pytest.raises(ValueError, match=message),
            torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream),
        ):
            step()


def test_graphs_read_the_half_precision_copy_but_never_a_stale_one(monkeypatch):
    from mpsoftmax.engines.triton import class_rows

    problem, options = (
        make_problem(13, 300, 16),
        SETTINGS["arcface"] | {"compute_dtype": "bfloat16"},
    )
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
            assert torch.equal(loss, fresh(x, y))
        loss.backward()
        optimizer.step()
