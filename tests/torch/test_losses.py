"""Sub-centres, filtering, soft-capping, the later margins, and losses written over `scores`."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import softplus

import mpsoftmax.torch as mp
from mpsoftmax.core import loss as core_loss
from mpsoftmax.core.margins import Margin
from tests.reference import (
    MORE_SETTINGS,
    SETTINGS,
    assert_close,
    combinations,
    dense,
    dense_logits,
    dense_losses,
    dense_scores,
    error,
    make_problem,
    own_loss,
)
from tests.torch.harness import DEVICE, ENGINES, backward, make_head, on_device, run

ALL = SETTINGS | MORE_SETTINGS


def exact_arrays(problem):
    x, y, *weights = (None if a is None else torch.tensor(a) for a in problem[:4])
    return x.double(), y, *(None if a is None else a.double() for a in weights)


def without_bias(options):
    return {name: value for name, value in options.items() if name != "bias"}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", MORE_SETTINGS)
def test_matches_dense(name, engine, short_blocks):
    problem, late = make_problem(13, 9, 16, **ALL[name]), len(name) % 2 == 0
    outcome = run(problem, late, engine=engine, memory_budget=400, **ALL[name])
    assert_close(outcome, dense(problem, **ALL[name]))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    options=combinations(),
    shape=st.tuples(st.integers(4, 30), st.integers(3, 900), st.integers(4, 24)),
    late=st.booleans(),
    loss=st.sampled_from([None, own_loss]),
)
def test_any_combination(options, shape, late, loss):
    problem = make_problem(*shape, **options)
    outcome = run(problem, late, loss, engine="native", **options)
    assert_close(outcome, dense(problem, loss=loss, **options))


@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.bfloat16, marks=pytest.mark.gpu), torch.float16], ids=str
)
@pytest.mark.parametrize("name", ["curricular", "filtered", "capped", "centers-curricular"])
def test_half_precision_is_within_twice_the_plain_error(name, dtype, tiling):
    shape = (300, 5003, 128) if DEVICE.type == "cuda" else (20, 300, 32)
    problem = make_problem(*shape, **ALL[name])
    exact = dense(problem, device=DEVICE, **ALL[name])
    with torch.autocast(DEVICE.type, dtype):
        plain = dense(problem, dtype=torch.float32, device=DEVICE, **ALL[name])
        outcome = run(problem, late=True, engine="triton", **ALL[name])
    for ours, theirs, expected in zip(outcome, plain, exact):
        assert expected is None or error(ours, expected) < 2 * error(theirs, expected)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["arcface-smoothed-ignored", "capped", "centers-filtered"])
def test_scores_and_a_loss_over_them(name, engine, short_blocks):
    problem = make_problem(12, 9, 16, **ALL[name])
    head = make_head(problem, engine=engine, **ALL[name])
    scores = head.scores(on_device(problem.x.reshape(3, 4, 16)), on_device(problem.y.reshape(3, 4)))
    counted = problem.y != ALL[name].get("ignore_index")
    for ours, expected in zip(
        scores, dense_scores(*exact_arrays(problem), **without_bias(ALL[name]))
    ):
        assert ours.shape == (3, 4)
        assert_close(ours.flatten()[counted], expected[counted])
        assert ours.flatten()[~counted].tolist() == expected[~counted].float().tolist()
    assert [score.requires_grad for score in scores] == [True, True, False]
    outcome = run(problem, engine == "triton", own_loss, engine=engine, **ALL[name])
    assert_close(outcome, dense(problem, loss=own_loss, **ALL[name]))


def test_an_ignored_row_has_no_gradient_even_if_the_loss_makes_nan_of_it():
    options = SETTINGS["bias-smoothed-ignored"]
    problem = make_problem(8, 9, 16, **options)
    outcome = run(
        problem, False, lambda target, others: softplus(others - target) ** 0.5, **options
    )
    kept = problem.y != -100
    counted = problem._replace(
        x=problem.x[kept], y=problem.y[kept], upstream=problem.upstream[kept]
    )
    expected = dense(
        counted, loss=lambda target, others: softplus(others - target) ** 0.5, **options
    )
    assert_close(outcome.weight, expected.weight)
    assert not outcome.x[~kept].any()


def test_scores_take_three_products(monkeypatch):
    problem, products, addmm = make_problem(8, 9, 16), [], torch.addmm
    monkeypatch.setattr(torch, "addmm", lambda *a, **k: products.append(1) or addmm(*a, **k))
    run(problem, True, own_loss, engine="native", **SETTINGS["arcface"])
    assert len(products) == 3


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("rate", [0.5, 0.05], ids=["filled", "outnumbered"])
@pytest.mark.parametrize(("name", "passes"), [("centers", 1), ("centers", 2), ("capped", 1)])
def test_sampling_and_accumulation(name, passes, rate, engine, samples):
    options, start, total = ALL[name], make_problem(6, 20, 16, **ALL[name]), 0
    head = make_head(start, engine=engine, sample_rate=rate, seed=0, **options)
    optimizer = mp.ShardSGD(head, lr=1.0, momentum=0.5)
    for number, loss in enumerate([None, own_loss][:passes]):
        problem = make_problem(6, 20, 16, number, **options)._replace(
            weight=start.weight, bias=start.bias
        )
        losses, x_gradient = backward(head, problem, loss)
        expected = dense(problem, loss=loss, rows=samples[-1], **options)
        assert_close(losses, expected.losses)
        assert_close(x_gradient, expected.x)
        total += expected.weight
    optimizer.step()
    assert_close(start.weight - head.get_weight(), total)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["centers", "capped"])
def test_predict(name, engine, short_blocks):
    problem = make_problem(6, 11, 16, **ALL[name])
    classes, scores = make_head(problem, engine=engine, **ALL[name]).predict(
        on_device(problem.x), 4
    )
    expected = dense_logits(*exact_arrays(problem), **without_bias(ALL[name]))[0].topk(4)
    assert classes.tolist() == expected.indices.tolist()
    assert_close(scores, expected.values)


def test_sub_centres_with_adamw_and_saved_state(tmp_path):
    options = MORE_SETTINGS["centers"]
    problem = make_problem(9, 7, 16, **options)
    x, y, weight, _ = exact_arrays(problem)
    theirs = torch.optim.AdamW([weight.requires_grad_()], 0.01, eps=1e-3)
    for step in range(2):
        head = make_head(problem, **options)
        ours = mp.ShardAdamW(head, 0.01, eps=1e-3)
        if step:
            head.load(tmp_path)
            mp.load_optimizer(head, ours, tmp_path)
        head(on_device(problem.x), on_device(problem.y)).backward()
        dense_losses(x, y, weight, **options).mean().backward()
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
        head.save(tmp_path)
        mp.save_optimizer(head, ours, tmp_path)
    assert_close(head.get_weight() - problem.weight, weight.detach().numpy() - problem.weight)
    with pytest.raises(ValueError, match=r"shape \(7, 3, 16\)"):
        mp.ShardedSoftmaxHead(7, 16).load(tmp_path)


def test_curricularface_tracks_saves_and_survives_a_skipped_step(tmp_path):
    problem, margin = make_problem(9, 20, 16), mp.CurricularFace()
    head = make_head(problem, margin=margin)
    head.mean_cosine.fill_(0.5)
    x, y, weight, _ = exact_arrays(problem)
    t = 0.495 + 0.01 * dense_scores(x, y, weight, margin=margin)[0].mean().item() / 64
    assert_close(backward(head, problem)[0], dense(problem, margin=margin, statistics=(t,)).losses)
    guard = mp.StepGuard(head, torch.optim.SGD(head.parameters(), 0.1))
    guard.step(lambda: backward(head, problem)[0] * np.nan)
    head.scores(on_device(problem.x), on_device(problem.y))
    head.eval().save(tmp_path)
    loaded = make_head(problem, margin=margin).eval()
    loaded.load(tmp_path)
    assert_close(
        backward(loaded, problem)[0], dense(problem, margin=margin, statistics=(t,)).losses
    )
    assert_close(loaded.mean_cosine, [t], 1e-6)


@dataclass(frozen=True)
class SquaredGap(Margin):
    """A new margin needs its values and nothing else."""

    margin: float = 0.2
    scale: float = 16

    def _target(self, f, cosine, inputs):
        return cosine - self.margin * (1 - cosine) ** 2

    def loss(self, target, others):
        return softplus(others - self.scale * self._target(None, target / self.scale, None))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_new_margin(engine):
    problem, margin = make_problem(9, 20, 16), SquaredGap()
    expected = dense(problem, margin=margin, loss=margin.loss)
    assert_close(run(problem, engine=engine, margin=margin), expected)


@pytest.mark.parametrize("name", ["arcface", "easy", "cosface", "bias"])
def test_the_fused_loss_is_the_plain_one(name, monkeypatch):
    problem = make_problem(40, 9, 8, **SETTINGS[name])
    fused = run(problem, engine="triton", **SETTINGS[name])
    monkeypatch.setattr(core_loss, "fused_margin", lambda options: None)
    assert_close(fused, run(problem, engine="triton", **SETTINGS[name]), 1e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_assignments_between_steps(engine, samples):
    problem = make_problem(6, 30, 16)
    head = make_head(problem, engine=engine, margin=mp.ArcFace(0))
    optimizer = mp.ShardSGD(head, lr=1.0)
    for margin, rate, smoothing in [(mp.ArcFace(0.2, 30), 0.5, 0.0), (mp.CosFace(), 1, 0.1)]:
        head.margin, head.sample_rate, head.label_smoothing = margin, rate, smoothing
        assert (head.margin, head.sample_rate, head.label_smoothing) == (margin, rate, smoothing)
        head.set_weight(problem.weight)
        backward(head, problem)
        # It must not reach back into a pass that is under way.
        head.margin, head.label_smoothing = mp.ArcFace(1.0, 8), 0.5
        optimizer.step()
        rows = samples[-1] if rate < 1 else None
        expected = dense(problem, margin=margin, label_smoothing=smoothing, rows=rows)
        assert_close(problem.weight - head.get_weight(), expected.weight)


@pytest.mark.gpu
def test_a_margin_warm_up_compiles_nothing(monkeypatch):
    import triton

    problem, compiled = make_problem(32, 300, 16), []
    head = make_head(problem, margin=mp.ArcFace(0.01), sample_rate=0.5, label_smoothing=0.01)
    optimizer = mp.ShardSGD(head, lr=0.1)
    for step in range(1, 12):
        head.margin = mp.ArcFace(step / 20, 64 / step)
        head.sample_rate, head.label_smoothing = 0.5 + step / 40, step / 100
        backward(head, problem)
        optimizer.step()
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k["repr"])
        )
    assert compiled == []


def test_other_assignments_raise():
    head = mp.ShardedSoftmaxHead(9, 4, margin=mp.ArcFace())
    fixed = ["num_classes", "in_features", "normalize_embeddings", "ignore_index", "sub_centers"]
    fixed += ["interclass_threshold", "softcap", "engine", "compute_dtype", "memory_budget", "seed"]
    for name in [*fixed, "fixed_batch", "process_group", "device"]:
        with pytest.raises(AttributeError, match=name):
            setattr(head, name, getattr(head, name))
    for margin in (None, mp.AdaFace(), mp.CurricularFace()):
        with pytest.raises(ValueError, match="cannot become"):
            head.margin = margin
    with pytest.raises(ValueError, match="sample_rate must be"):
        head.sample_rate = 0
    assert (head.margin, head.sample_rate) == (mp.ArcFace(), 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sub_centers": 2}, "sub_centers=2 works on cosines"),
        ({"sub_centers": 9, "margin": mp.ArcFace()}, "sub_centers must be one of"),
        ({"interclass_threshold": 0.4}, "interclass_threshold=0.4 works on cosines"),
        ({"softcap": 30, "margin": mp.ArcFace()}, "softcap needs margin=None"),
        ({"softcap": 30, "label_smoothing": 0.1}, "label_smoothing is not supported with softcap"),
        ({"margin": mp.CurricularFace(), "label_smoothing": 0.1}, "with CurricularFace"),
        ({"margin": mp.CurricularFace(), "interclass_threshold": 0.4}, "cannot be combined"),
        ({"margin": mp.MagFace(), "normalize_embeddings": False}, "MagFace reads"),
    ],
)
def test_unsupported_combinations_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        mp.ShardedSoftmaxHead(9, 4, **options)


def test_bad_margins_and_a_lookup_among_sub_centres():
    with pytest.raises(ValueError, match=r"lengths\[1\]"):
        mp.MagFace(lengths=(10, 10))
    with pytest.raises(TypeError, match="margins must be a pair"):
        mp.MagFace(margins=0.5)
    with pytest.raises(ValueError, match="sub_centers=2"):
        mp.ShardedEmbedding(mp.ShardedSoftmaxHead(9, 4, margin=mp.ArcFace(), sub_centers=2))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("ignored", [False, True])
def test_a_bias_of_minus_infinity_masks_its_class(ignored, engine, short_blocks):
    problem, masked = make_problem(9, 20, 16, bias=True), [0, *range(7, 14), 19]
    problem.bias[masked] = -np.inf
    problem.y[np.isin(problem.y, masked)] = 3
    options = {"ignore_index": 3} if ignored else {}
    for late in (False, True):
        found = run(problem, late, engine=engine, bias=True, **options)
        assert_close(found, dense(problem, **options))
    classes, _ = make_head(problem, engine=engine, bias=True).predict(on_device(problem.x), 13)
    allowed = [-1, -1, *np.setdiff1d(range(20), masked)]
    assert (classes[:, 11:] == -1).all() and (np.sort(classes.cpu()) == allowed).all()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_masked_class_stays_masked_under_a_cap(engine):
    problem = make_problem(4, 4, 16, bias=True)
    problem.x[:], problem.y[:], problem.bias[2:] = problem.x[0], range(4), -np.inf
    head = make_head(problem, engine=engine, bias=True, softcap=2.0)
    x, y = on_device(problem.x), on_device(problem.y)
    logits = problem.weight[:2].astype("float64") @ problem.x[0] + problem.bias[:2]
    weights = np.exp(2 * np.tanh(logits / 2))
    assert_close((-head(x, y, "none")).exp().detach().cpu(), [*weights / weights.sum(), 0, 0])
    assert head.scores(x[:1], y[None, :2]).highest <= -1e30
    assert head.predict(x, 3)[1][:, 2].isneginf().all()
