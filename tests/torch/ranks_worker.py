"""What each rank of `test_ranks.py` checks. Run as: ranks_worker RANK SIZE BACKEND ENGINE DIR."""

import datetime
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from mpsoftmax.core import sharded_call
from mpsoftmax.core.partition import consecutive
from mpsoftmax.torch import ArcFace, ShardedEmbedding, ShardedSoftmaxHead, ShardSGD, clip_grad_norm_
from mpsoftmax.torch import head as head_module
from mpsoftmax.torch.distributed import collectives
from mpsoftmax.torch.step import call, device_checks
from tests import fake_graphs
from tests.draws import record_draws
from tests.ranking import RANKED, ranked
from tests.reference import (
    MORE_SETTINGS,
    SETTINGS,
    TOLERANCE,
    assert_close,
    dense,
    dense_losses,
    loss_of_several,
    make_problem,
    own_loss,
    with_labels,
)
from tests.torch.harness import DEVICE, backward, make_head, on_device
from tests.torch.ranks import be_patient

ARCFACE = SETTINGS["arcface"]


def my_rows(sizes):
    rows = consecutive(sizes)[dist.get_rank()]
    return slice(rows.start, rows.stop)


def trunk_and_head_equal_the_dense_model(engine, sizes, reduction, name, late):
    options, mine = dict((SETTINGS | MORE_SETTINGS)[name]), my_rows(sizes)
    problem = make_problem(sum(sizes), 29, 16, **options)
    head = make_head(problem, engine=engine, **options)
    options.pop("bias", None)
    torch.manual_seed(0)
    linear = torch.nn.Linear(16, 16).to(DEVICE)
    trunk = DistributedDataParallel(linear)
    ours = [*linear.parameters(), *head.parameters()]
    exact = [p.detach().double().cpu().requires_grad_() for p in linear.parameters()]
    exact += [torch.tensor(a).double().requires_grad_() for a in problem[2:4] if a is not None]
    optimizer = ShardSGD(head, lr=1.0) if late else torch.optim.SGD(head.parameters(), lr=1.0)

    loss = head(trunk(on_device(problem.x[mine])), on_device(problem.y[mine]), reduction)
    x = torch.nn.functional.linear(torch.tensor(problem.x).double(), *exact[:2])
    losses = dense_losses(x, torch.tensor(problem.y), *exact[2:], **options)
    if reduction == "none":
        loss.backward(on_device(problem.upstream[mine]))
        (losses @ torch.tensor(problem.upstream).double() / len(sizes)).backward()
        expected = losses[mine]
    else:
        # Ranks may weigh the same loss differently.
        (loss * (1 + dist.get_rank())).backward()
        counted = (problem.y != options.get("ignore_index")).sum()
        expected = losses.sum() / (counted if reduction == "mean" else 1)
        (expected * (len(sizes) + 1) / 2).backward()
    assert loss.shape == expected.shape
    # A rank's few rows may all have losses too small for the reference's own subtraction.
    assert (loss.cpu() - expected).norm() < TOLERANCE * max(expected.norm(), losses.mean())

    assert_close(clip_grad_norm_([trunk, head], 0.5), torch.nn.utils.clip_grad_norm_(exact, 0.5))
    optimizer.step()
    assert_close(ours[0].grad, exact[0].grad)
    assert_close(problem.weight - head.get_weight(), exact[2].grad)
    if problem.bias is not None:
        assert_close(problem.bias - head.get_bias(), exact[3].grad)


def scores_equal_the_dense_model(engine, sizes, labels=None, **arguments):
    options, mine, loss = MORE_SETTINGS["centers-filtered"], my_rows(sizes), own_loss
    problem = make_problem(sum(sizes), 29, 16, **options)
    if labels:
        problem, loss = with_labels(problem, labels), loss_of_several
    head = make_head(problem, engine=engine, **options, **arguments)
    optimizer = ShardSGD(head, lr=len(sizes))
    own = problem._replace(x=problem.x[mine], y=problem.y[mine], upstream=problem.upstream[mine])
    with pytest.MonkeyPatch.context() as patch:
        calls, everyones = record_draws(patch.setattr), [None] * len(sizes)
        losses, x_gradient = backward(head, own, loss)
    optimizer.step()
    dist.all_gather_object(everyones, calls[0] and calls[0][0])
    expected = dense(problem, loss=loss, drawn=calls[0] and everyones, **options)
    if len(losses):
        assert_close(losses, expected.losses[mine])
        assert_close(x_gradient, expected.x[mine])
    assert_close(problem.weight - head.get_weight(), expected.weight)


def a_fixed_batch_needs_no_word_between_the_hosts(engine, sizes):
    problem, mine, last = make_problem(sum(sizes), 29, 16), my_rows(sizes), len(sizes) - 1
    head = make_head(problem, engine=engine, fixed_batch=True, **ARCFACE)
    optimizer, weight = ShardSGD(head, lr=0.1), problem.weight.astype(float)
    x, y = on_device(problem.x[mine]), on_device(problem.y[mine])
    with pytest.MonkeyPatch.context() as patch:
        for _ in range(2):
            head(x.requires_grad_(), y, "sum").backward()
            optimizer.step()
            ones = np.ones(len(problem.y))
            weight = (
                weight
                - 0.1 * dense(problem._replace(weight=weight, upstream=ones), **ARCFACE).weight
            )
            patch.setattr(
                head._state.ranks.hosts, "start_meeting", lambda *_: pytest.fail("hosts talked")
            )
    assert_close(problem.weight - head.get_weight(), problem.weight - weight)
    with pytest.raises(ValueError, match="fixed_batch=True promises"):
        head(torch.cat([x, x, x.new_ones(1, 16)]), y.new_zeros(2 * len(y) + 1), "sum")
    if last and min(sizes):
        head.margin = ArcFace(0.4 if dist.get_rank() == last else 0.5)
        assert head(x, y, "sum").isnan()
        optimizer.step()
        with pytest.raises(ValueError, match="same on every rank"):
            head.eval()(x, y)


def steps_replay_as_graphs_between_the_collectives(engine, sizes, reduction, fixed):
    problem, mine = make_problem(sum(sizes), 29, 16), my_rows(sizes)
    with pytest.MonkeyPatch.context() as patch:
        if DEVICE.type == "cpu":
            fake_graphs.install_for_heads(patch.setattr)
            engine = "native"
        head = make_head(problem, engine=engine, fixed_batch=fixed, **ARCFACE)
        optimizer = ShardSGD(head, lr=0.01)
        for step in range(1, 7):
            before = head.get_weight()
            x = on_device(problem.x[mine], requires_grad=True)
            # Ranks weigh the loss differently, and differently in each step.
            (
                head(x, on_device(problem.y[mine]), reduction).sum() * (step + dist.get_rank())
            ).backward()
            optimizer.step()
    assert optimizer._heads[head._state].replay._actions, "the step was not replayed"
    factors = step + np.arange(len(sizes))
    upstream = (
        np.repeat(factors, sizes) if reduction == "none" else np.full(sum(sizes), factors.sum())
    )
    expected = dense(problem._replace(weight=before, upstream=upstream.astype(float)), **ARCFACE)
    if len(x):
        assert_close(x.grad, expected.x[mine])
    assert_close(before - head.get_weight(), 0.01 * expected.weight / len(sizes))


def arguments_are_compared(engine):
    last = dist.get_rank() == dist.get_world_size() - 1
    with pytest.raises(ValueError, match=r"num_classes must be the same .* 50 on rank 0 but 54"):
        ShardedSoftmaxHead(54 if last else 50, 16)
    head = ShardedSoftmaxHead(50, 16, engine=engine, device=DEVICE)
    head.label_smoothing = 0.1 * last
    with pytest.raises(ValueError, match="label_smoothing must be the same"):
        head(torch.ones(1, 16, device=DEVICE), on_device([0]))


def sampling_and_prediction(engine, sizes):
    problem, mine = make_problem(sum(sizes), 200, 16), my_rows(sizes)
    head = make_head(problem, engine=engine, sample_rate=0.3, **ARCFACE)
    classes, _ = head.predict(on_device(problem.x[mine]), k=30)
    cosines = problem.x.astype(float) @ problem.weight.T / np.linalg.norm(problem.weight, axis=1)
    assert classes.tolist() == np.argsort(-cosines)[mine, :30].tolist()
    optimizer = ShardSGD(head, lr=0.1, weight_decay=0.1)
    loss = head(on_device(problem.x[mine]), on_device(problem.y[mine]))
    loss.backward()
    optimizer.step()
    rows = np.flatnonzero((head.get_weight() != problem.weight).any(1))
    assert 50 < len(rows) < 80
    x, y, weight = (torch.tensor(a) for a in problem[:3])
    assert_close(loss, dense_losses(x.double(), y, weight.double(), rows=rows, **ARCFACE).mean())


def ranking(engine, sizes):
    case, mine = ranked(sum(sizes), 50, **RANKED["capped"]), my_rows(sizes)
    head = make_head(case.problem, engine=engine, **RANKED["capped"])
    x, y, exclude = (on_device(a[mine]) for a in (*case.problem[:2], case.exclude))
    # Each rank pads to its own width.
    exclude = torch.nn.functional.pad(exclude, (0, mine.start), value=-1)
    assert head.label_rank(x, y, exclude).tolist() == case.ranks[mine].tolist()
    case.check_best(*(a.cpu().numpy() for a in head.predict(x, 48, exclude)), mine)
    with pytest.raises(ValueError, match="exclude has 50"):
        head.label_rank(x, y, exclude.fill_(50) if mine.stop == sum(sizes) else None)


def tied_embedding(engine, sizes):
    problem, mine = make_problem(sum(sizes), 29, 16), my_rows(sizes)
    head, tokens = make_head(problem, engine=engine), np.roll(problem.y, 1)
    optimizer = ShardSGD(head, lr=1.0)
    head(ShardedEmbedding(head)(on_device(tokens[mine])), on_device(problem.y[mine])).backward()
    optimizer.step()
    weight = torch.tensor(problem.weight).double().requires_grad_()
    dense_losses(weight[tokens], torch.tensor(problem.y), weight).mean().backward()
    assert_close(problem.weight - head.get_weight(), weight.grad)


def bad_input_on_one_rank_raises_on_all(engine):
    problem, last = make_problem(4, 29, 16), dist.get_rank() == dist.get_world_size() - 1
    head = make_head(problem, engine=engine, **ARCFACE)
    x, y = on_device(problem.x), on_device(problem.y)
    with pytest.raises(ValueError, match=r"not \(4, 15\)"):
        head(x[:, :15] if last else x, y)
    with pytest.raises(ValueError, match="label 57"):
        head(x, y + 29 * last)
    optimizer = ShardSGD(head, lr=0.1, weight_decay=0.1)
    head(x, y + 29 * last).backward()
    optimizer.step()
    with pytest.raises(ValueError, match="label 57"):
        head(x, y)
    scaler = torch.amp.GradScaler(DEVICE.type)
    scaler.scale(head(x, y, "none").sum() * (float("inf") if last else 1)).backward()
    scaler.step(optimizer)
    np.testing.assert_array_equal(head.get_weight(), problem.weight)
    if dist.get_world_size() > 1:
        with pytest.raises(ValueError, match="call the head differently"):
            head(x, y, "sum" if last else "none")
        with pytest.raises(ValueError, match="number of labels a row"):
            head.scores(x, y[:, None].expand(-1, 2 + last))
        even = ShardedSoftmaxHead(24, 16).to(DEVICE)
        with pytest.raises(ValueError, match="outside DistributedDataParallel"):
            DistributedDataParallel(even)(x, y % 24)


def weights_move_between_rank_counts(folder):
    """The test saved `given` from one process, and reads `saved`."""
    head = ShardedSoftmaxHead(29, 16, seed=3).to(DEVICE)
    np.testing.assert_array_equal(head.get_weight(), np.load(folder / "seed3.npy"))
    head.load(folder / "given")
    head.save(folder / "saved")


def main(rank, size, backend, engine, folder):
    rank, size, folder = int(rank), int(size), Path(folder)
    torch.set_num_threads(1)
    be_patient()
    dist.init_process_group(
        backend, f"file://{folder}/store", datetime.timedelta(seconds=200), size, rank
    )
    # One rank goes through the collectives too, and the CPU checks labels late, as a GPU does.
    head_module.ranks_of = lambda group: collectives.Ranks(dist.group.WORLD)
    device_checks.reading_waits = lambda tensor: True
    equal, unequal = [4] * size, [5, 0, 2, 1, 0, 3, 1, 2][:size]
    for number, reduction in enumerate(["mean", "sum", "none"]):
        for sizes in (equal, unequal):
            for late, name in enumerate(["bias-smoothed-ignored", "adaface"]):
                trunk_and_head_equal_the_dense_model(
                    engine, sizes, reduction, name, (late + number) % 2
                )
    scores_equal_the_dense_model(engine, unequal)
    scores_equal_the_dense_model(engine, unequal, labels=3, gradient_samples=2, fixed_batch=True)
    a_fixed_batch_needs_no_word_between_the_hosts(engine, equal if size < 3 else unequal)
    steps_replay_as_graphs_between_the_collectives(engine, equal, "sum", fixed=True)
    steps_replay_as_graphs_between_the_collectives(engine, unequal, "sum", fixed=False)
    steps_replay_as_graphs_between_the_collectives(engine, unequal, "none", fixed=False)
    if size > 1:
        arguments_are_compared(engine)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharded_call, "FEW_PROCESSES", 0)
        scores_equal_the_dense_model(engine, unequal, labels=2)
        for name in ("magface", "centers-curricular"):
            trunk_and_head_equal_the_dense_model(engine, unequal, "mean", name, True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(call, "_SMALL_BATCH", 0)
        trunk_and_head_equal_the_dense_model(engine, unequal, "mean", "magface", True)
        steps_replay_as_graphs_between_the_collectives(engine, equal, "sum", fixed=False)
    sampling_and_prediction(engine, unequal)
    ranking(engine, unequal)
    tied_embedding(engine, unequal)
    bad_input_on_one_rank_raises_on_all(engine)
    weights_move_between_rank_counts(folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
