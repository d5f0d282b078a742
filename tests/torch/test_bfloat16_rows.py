"""`weight_dtype="bfloat16"`. Triton's interpreter cannot multiply bfloat16, so it uses float32."""

import numpy as np
import pytest
import torch

from mpsoftmax.engines.rounding import round_stochastically
from mpsoftmax.torch import (
    ShardAdamW,
    ShardedEmbedding,
    ShardedSoftmaxHead,
    ShardSGD,
    load_optimizer,
    save_optimizer,
)
from tests.reference import MORE_SETTINGS, SETTINGS, assert_close, dense, error, make_problem
from tests.torch.harness import DEVICE, ENGINES, backward, make_head, on_device

ALL, NARROW = SETTINGS | MORE_SETTINGS, {"weight_dtype": "bfloat16"}
# Stochastic rounding moves a value by less than its last bit, and by half that on average.
ROUNDING = 2**-8


def rounded(array):
    return torch.tensor(array).bfloat16().float().numpy()


def narrow_problem(*shape, **options):
    problem = make_problem(*shape, **options)
    return problem._replace(weight=rounded(problem.weight))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("name", "rate"), [("arcface", 1), ("arcface", 0.5), ("bias", 1), ("centers-filtered", 0.1)]
)
def test_matches_dense(name, rate, engine, samples):
    problem = narrow_problem(9, 20, 16, **ALL[name])
    head = make_head(problem, engine=engine, sample_rate=rate, **NARROW, **ALL[name])
    optimizer = ShardSGD(head, lr=0.1, momentum=0.9)
    losses, x_gradient = backward(head, problem)
    optimizer.step()
    expected = dense(problem, rows=samples[-1] if samples else None, **ALL[name])
    assert_close(losses, expected.losses)
    assert_close(x_gradient, expected.x)
    momentum = optimizer.state[head.weight]["momentum_buffer"]
    assert head.weight.dtype == momentum.dtype == torch.bfloat16
    assert_close(momentum, expected.weight, ROUNDING)
    assert_close(head.get_weight(), problem.weight - 0.1 * expected.weight, ROUNDING)


@pytest.mark.gpu
@pytest.mark.parametrize("smoothing", [0.0, 0.1], ids=["alike", "mixed passes"])
@pytest.mark.parametrize(
    ("name", "width"),
    [("arcface", 128), ("arcface", 640), ("scale-100", 128), ("plain", 128), ("magface", 128)],
)
def test_the_rows_themselves_are_the_operand(name, width, smoothing):
    options = ALL[name] | {"label_smoothing": 0.0}
    problem = narrow_problem(300, 5003, width, **options)
    head = make_head(problem, memory_budget=2**30, **NARROW, **options)
    optimizer = ShardSGD(head, lr=0.01, momentum=1e-9)
    for _ in range(3):
        problem, exact, plain = problem._replace(weight=head.get_weight()), 0, 0
        for head.label_smoothing in (0.0, smoothing):
            each = options | {"label_smoothing": head.label_smoothing}
            expected = dense(problem, device=DEVICE, **each)
            with torch.autocast("cuda", torch.bfloat16):
                theirs = dense(problem, dtype=torch.float32, device=DEVICE, **each)
                ours = backward(head, problem)
            for a, b, c in zip(ours, theirs, expected):
                assert error(a, c) < 2 * error(b, c)
            exact, plain = exact + expected.weight, plain + theirs.weight
        optimizer.step()
        momentum = optimizer.state[head.weight]["momentum_buffer"]
        assert error(momentum, exact) < 2 * error(plain, exact) + ROUNDING
    with torch.autocast("cuda", torch.bfloat16):
        found = head.predict(on_device(problem.x))[1]
    assert_close(found, head.predict(on_device(problem.x))[1], ROUNDING)


def decayed(kind, engine, shrink, steps):
    """Weights of 1.75, where the last bit is 2^-7, after steps of decay with no gradient."""
    head = ShardedSoftmaxHead(4, 512, engine=engine, seed=0, device=DEVICE, **NARROW)
    head.set_weight(np.full((4, 512), 1.75))
    optimizer = kind(head, lr=1.0, weight_decay=shrink)
    for _ in range(steps):
        head(torch.zeros(1, 512, device=DEVICE), on_device([0])).backward()
        optimizer.step()
    return head.get_weight()


@pytest.mark.parametrize("engine", ["native", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", [ShardSGD, ShardAdamW])
def test_a_twentieth_of_the_last_bit_adds_up(kind, engine):
    shrink = 2**-7 / 20 / 1.75
    exact = 1.75 * (1 - (1 - shrink) ** 1000)
    assert (1.75 - decayed(kind, engine, shrink, 1000)).mean() == pytest.approx(exact, rel=0.02)


@pytest.mark.parametrize("kind", [ShardSGD, ShardAdamW])
def test_the_engines_round_with_the_same_noise(kind):
    native, triton = (decayed(kind, engine, 2**-10, 2) for engine in ENGINES)
    assert len(np.unique(native)) == 3
    np.testing.assert_array_equal(triton, native)


def test_rounding_keeps_exact_values_infinities_and_nans():
    values = torch.tensor([0.0, -1.5, np.inf, -np.inf, 0.0])
    values.view(torch.int32)[-1] = 0x7FFFFFFF
    result = round_stochastically(values, torch.full((5,), 0xFFFF)).float()
    torch.testing.assert_close(result, values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("kind", [ShardSGD, ShardAdamW])
def test_a_resumed_run_has_the_same_bits(kind, engine, tmp_path):
    problem = narrow_problem(9, 20, 16)

    def start(**options):
        head = make_head(problem, engine=engine, sample_rate=0.6, **ALL["arcface"], **options)
        return head, ShardSGD(head, 0.01, 0.9) if kind is ShardSGD else ShardAdamW(head)

    def step(head, optimizer):
        backward(head, problem)
        optimizer.step()
        return head.get_weight()

    first = start(**NARROW)
    saved = step(*first)
    first[0].save(tmp_path)
    save_optimizer(*first, tmp_path)
    resumed, wide = start(**NARROW), start()
    for head, optimizer in (resumed, wide):
        head.load(tmp_path)
        load_optimizer(head, optimizer, tmp_path)
        np.testing.assert_array_equal(head.get_weight(), saved)
    expected = step(*first)
    np.testing.assert_array_equal(step(*resumed), expected)
    assert_close(expected, step(*wide), ROUNDING)
    wide[0].save(tmp_path)
    resumed[0].load(tmp_path)
    np.testing.assert_array_equal(resumed[0].get_weight(), rounded(wide[0].get_weight()))


def test_default_weights_are_the_float32_ones_rounded_and_survive_a_cast():
    head = ShardedSoftmaxHead(70_000, 300, seed=3, device=DEVICE, **NARROW).float()
    stream = np.random.default_rng([3, 65]).standard_normal((873, 300), np.float32)
    assert head.weight.dtype == torch.bfloat16
    expected = rounded(stream * np.float32(0.01))
    np.testing.assert_array_equal(head.get_weight()[65 * 873 : 66 * 873], expected)


def test_a_tied_embedding_works_and_other_optimizers_are_refused():
    problem = narrow_problem(9, 20, 16)
    head, y = make_head(problem, **NARROW), on_device(problem.y)
    for loss in (head(on_device(problem.x), y), ShardedEmbedding(head)(y).sum()):
        with pytest.raises(ValueError, match="needs a ShardSGD or ShardAdamW"):
            loss.backward()
    optimizer, vectors = ShardSGD(head, lr=1.0), ShardedEmbedding(head)(y[:2])
    np.testing.assert_array_equal(vectors.detach().cpu(), problem.weight[problem.y[:2]])
    vectors.sum().backward()
    optimizer.step()
    problem.weight[problem.y[:2]] -= 1
    assert_close(head.get_weight(), problem.weight, ROUNDING)
