import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.ranking import RANKED, ranked
from tests.reference import make_problem
from tests.torch.harness import ENGINES, make_head, on_device


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", RANKED)
def test_ranks_and_best_classes_are_the_dense_ones(name, engine, short_blocks):
    case = ranked(12, 23, **RANKED[name])
    head = make_head(case.problem, engine=engine, sample_rate=0.5, **RANKED[name])
    x, y, exclude = (on_device(a).unflatten(0, (3, 4)) for a in (*case.problem[:2], case.exclude))
    ranks = head.label_rank(x, y, exclude)
    assert ranks.dtype == torch.int64 and ranks.tolist() == case.ranks.reshape(3, 4).tolist()
    assert head.label_rank(x, y).flatten().tolist() == case.ranks_among_all.tolist()
    assert head.label_rank(x[:0], y[:0], exclude[:0]).shape == (0, 4)
    for k in (3, 23):
        case.check_best(*(a.flatten(0, 1).cpu().numpy() for a in head.predict(x, k, exclude)))
    assert torch.equal(head.predict(x, 3, exclude[..., :0])[0], head.predict(x, 3)[0])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_copy_of_the_labels_row_is_not_higher(dtype, engine):
    problem = make_problem(64, 64, 32)
    problem.weight[32:] = problem.weight[:32]
    head = make_head(problem, engine=engine, compute_dtype=dtype)
    x, y = on_device(problem.x), on_device(problem.y)
    classes, scores = head.predict(x, 64)
    assert torch.equal(head.label_rank(x, y), (scores > scores[classes == y[:, None], None]).sum(1))


def test_nor_is_it_on_a_cpu_when_the_batch_has_few_labels():
    """cuBLAS chooses its kernel by a product's whole shape, so on a GPU rounding can split it."""
    problem = make_problem(60, 2048, 128)
    problem.weight[1024:], problem.y[:] = problem.weight[:1024], [5, 50, 500] * 20
    x, y = torch.tensor(problem.x + 100 * problem.weight[problem.y]), torch.tensor(problem.y)
    head = make_head(problem).cpu()
    best, second = head.predict(x, 2)[1].T
    assert (tied := best == second).any() and not head.label_rank(x, y)[tied].any()


def test_a_row_that_is_not_finite_is_no_hit():
    problem = make_problem(3, 20, 16)
    problem.x[1] = np.nan
    assert make_head(problem).label_rank(on_device(problem.x), on_device(problem.y))[1] == 20


@pytest.mark.parametrize(
    ("labels", "exclude", "error", "message"),
    [
        ([0, 20], [[1], [2]], ValueError, "label 20 in row 1"),
        ([0, 1], [[1], [20]], ValueError, "exclude has 20 in row 1"),
        ([0, 1], [[-2], [1]], ValueError, "exclude has -2 in row 0"),
        ([0, 1], [[1.5], [1]], ValueError, "exclude has 1.5 in row 0"),
        ([0, 1], [1, 2], ValueError, r"exclude of shape \(2, E\), not \(2,\)"),
        ([0, 1], [[True], [False]], TypeError, "integers, not bool"),
    ],
)
def test_bad_input(labels, exclude, error, message):
    problem = make_problem(2, 20, 16)
    with pytest.raises(error, match=message):
        make_head(problem).label_rank(*map(on_device, (problem.x, labels, exclude)))


def test_the_recommender_learns_what_comes_next(tmp_path, monkeypatch, capsys):
    lines = [f"{user} {(user + step) % 200 + 1}" for user in range(400) for step in range(5)]
    (tmp_path / "purchases.txt").write_text("\n".join(lines))
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "purchases.txt"), "--epochs", "10"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_recommender.py"))
    # Chance is 0.02.
    assert float(re.search(r"Test NDCG@10 (\S+),", capsys.readouterr().out)[1]) > 0.5
