"""`gradient_samples`."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from mpsoftmax.torch import linear_cross_entropy
from mpsoftmax.torch.linear_loss import chunks, drawn_loss, draws
from tests.draws import UNBIASED_BELOW, crowded_problem
from tests.torch.harness import DEVICE, ENGINES, on_device
from tests.torch.linear_loss.cases import (
    OPTIONS,
    Case,
    biases,
    check,
    dense,
    errors,
    make_case,
    outcome,
    use_engine,
)

drawn = partial(linear_cross_entropy, gradient_samples=3)
# The estimate is then close to the dense gradient.
many_drawn = partial(linear_cross_entropy, gradient_samples=1024)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def seeded(function, case):
    torch.manual_seed(0)
    return outcome(function, case)


@pytest.mark.parametrize(("name", "reduction"), list(zip(OPTIONS, ["mean", "sum", "none"] * 2)))
def test_the_loss_is_exact_and_the_gradients_have_no_bias(name, reduction):
    case = make_case(rows=150, reduction=reduction, **OPTIONS[name])
    assert max(biases(drawn, case)) < UNBIASED_BELOW
    check(case, many_drawn, tolerance=5e-3)


def crowded_case():
    x, y, weight, *_ = crowded_problem(128, batch=48)
    return Case(on_device(x) / 2, on_device(weight), None, on_device(y), {"reduction": "none"})


def best_of_each_node(masses, *arguments):
    """A sampler that keeps only each node's likeliest class, with the node's whole mass."""
    nodes = masses.unflatten(0, (-1, draws.FAN))
    best = nodes == nodes.amax(1, keepdim=True)
    return draws.draw((best * nodes.sum(1, keepdim=True)).flatten(0, 1), *arguments)


def too_few_starts(masses, starts, *arguments):
    return draws.draw(masses, starts / 2, *arguments)


def test_hard_negatives_that_lie_side_by_side_get_their_shares():
    assert max(biases(drawn, crowded_case(), repeats=100)) < UNBIASED_BELOW


@pytest.mark.parametrize("sampler", [best_of_each_node, too_few_starts])
def test_a_biased_sampler_fails_that_test(sampler, monkeypatch):
    monkeypatch.setattr(drawn_loss, "draw", sampler)
    assert min(biases(drawn, crowded_case(), repeats=100)) > 2 * UNBIASED_BELOW


@pytest.mark.parametrize("engine", ENGINES)
@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(1, 4), st.sampled_from([1, 31, 32, 33, 1024, 1100]), st.integers(1, 20))
def test_each_point_finds_its_class_and_never_one_without_mass(engine, rows, classes, count):
    generator = torch.Generator().manual_seed(rows + count)
    masses = torch.randint(-6, 4, (classes, rows), generator=generator).clamp(min=0).to(DEVICE)
    masses[classes // 2] = 5
    starts = torch.tensor([0.37, 0, 1 - 2**-24, 0.81], device=DEVICE)[:rows]
    total, found = draws.draw(masses.bfloat16(), starts, count, engine)
    assert torch.equal(total, masses.sum(0).float())
    places = torch.arange(count, device=DEVICE) + starts.double()[:, None]
    points = places * total[:, None] / count
    own, ends = masses.T.gather(1, found), masses.cumsum(0).T.gather(1, found)
    assert (own > 0).all() and (found.diff() >= 0).all()
    assert ((ends - own - 1e-3 <= points) & (points <= ends + 1e-3)).all()


@pytest.mark.parametrize(
    ("name", "dtype"), [("smoothed", torch.float32), ("capped", torch.float16)], ids=str
)
def test_the_kernels_take_the_same_draws_as_the_operators(name, dtype, monkeypatch):
    case, found = make_case(19, 70, 21, dtype, reduction="none", **OPTIONS[name]), []
    for engine in ENGINES:
        use_engine(monkeypatch, engine)
        found.append(seeded(partial(drawn, gradient_samples=5), case))
    assert max(errors(*found)) < max(2e-5, torch.finfo(dtype).eps)


@pytest.mark.parametrize("width", [1, 1030])
def test_the_sums_of_a_popular_class_and_of_one_never_drawn(width, engine):
    classes = torch.randint(2, (150, 2), device=DEVICE) * 2
    slopes, x = torch.randn(150, 2, device=DEVICE).relu(), torch.randn(150, width, device=DEVICE)
    expected = (functional.one_hot(classes, 4) * slopes[..., None]).sum(1).T.double() @ x.double()
    found = draws.Bags.by_class(classes, slopes, 4).sums(x, torch.float32, engine)
    assert errors([found], [expected])[0] < 2e-6


def test_the_targets_term_and_label_smoothings_are_exact(engine):
    """With one other class there is nothing left to chance."""
    for name in ("smoothed", "capped-and-smoothed"):
        check(make_case(7, classes=2, **OPTIONS[name]), drawn)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_and_autocast(dtype):
    case = make_case(dtype=dtype, bias=True)
    assert {a.dtype for a in check(case, many_drawn, tolerance=8e-3)[1:]} == {dtype}
    case = case._replace(matrix=case.matrix.float())
    found = check(case, torch.autocast(DEVICE.type, dtype)(many_drawn), tolerance=8e-3)
    assert [a.dtype for a in found[1:]] == [dtype, torch.float32, dtype]


def test_masked_classes_are_never_drawn():
    case = make_case(bias=True)
    case.bias[20:] = -math.inf
    _, _, matrix, bias = check(case._replace(labels=case.labels.clamp(max=19)), many_drawn, 5e-3)
    assert not matrix[20:].any() and not bias[20:].any()


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("learning", range(3), ids=["input", "matrix", "bias"])
def test_one_product_gives_any_gradient(learning, reduction, products):
    case = make_case(rows=24, bias=True, reduction=reduction)
    leaf = case[learning].requires_grad_()
    loss = many_drawn(*case[:2], case.labels, linear_bias=case.bias, reduction=reduction)
    loss.backward(torch.arange(1, loss.numel() + 1, device=DEVICE).cos().view(loss.shape))
    assert errors([leaf.grad], [outcome(dense, case, torch.float64)[1 + learning]])[0] < 1e-2
    # The 16 counted rows fill two chunks.
    assert len(products) == 2


@pytest.mark.parametrize("rows", [0, 9])
def test_no_counted_row_gives_no_gradient(rows):
    case = make_case(rows, **OPTIONS["capped-and-smoothed"])
    case.labels[:] = -100
    loss, *gradients = outcome(drawn, case)
    assert loss.isnan() and not any(a.any() for a in gradients)


def test_a_nan_reaches_the_loss_and_the_gradients(engine):
    case = make_case(rows=3)
    case.matrix[30, 2] = math.nan
    assert all(a.isnan().any() for a in outcome(drawn, case))


def test_a_layer_for_each_of_a_rows_labels():
    x, matrix, _, labels, _ = make_case(classes=40)
    case = Case(x, matrix.view(20, 2, 16), None, torch.stack([labels % 20, labels % 7], 1), {})
    assert max(errors(seeded(many_drawn, case), outcome(linear_cross_entropy, case))) < 5e-3


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_seed_fixes_the_bits_and_each_step_draws_afresh(reentrant):
    x, matrix, _, labels, _ = make_case()

    def two_steps(function):
        torch.manual_seed(0)
        leaves = [matrix.clone().requires_grad_() for _ in range(2)]
        for leaf in leaves:
            function(x, leaf, labels).backward()
        return [leaf.grad for leaf in leaves]

    plain = two_steps(drawn)
    assert not torch.equal(*plain)
    recomputed = two_steps(partial(checkpoint, drawn, use_reentrant=reentrant))
    assert all(map(torch.equal, plain, recomputed))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_one_compiled_graph_takes_the_same_draws(backend):
    torch.compiler.reset()
    compiled = torch.compile(linear_cross_entropy, fullgraph=True, backend=backend)
    for rows, count in ((19, 3), (11, 4)):
        case = make_case(rows, reduction="none", gradient_samples=count, **OPTIONS["smoothed"])
        assert all(map(torch.equal, seeded(compiled, case), seeded(linear_cross_entropy, case)))


@pytest.mark.gpu
def test_many_tiles_and_chunks_in_a_cuda_graph(monkeypatch):
    monkeypatch.setitem(chunks.CHUNK_BYTES, "triton", 2**25)
    case = make_case(1500, 50_257, 768, torch.bfloat16, **OPTIONS["bias-and-weights"])
    case = case._replace(labels=case.labels.abs())
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        check(case, many_drawn, tolerance=0.05)
        first = seeded(drawn, case)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = outcome(drawn, case)
    torch.manual_seed(0)
    for same in (True, False):
        graph.replay()
        assert all(map(torch.equal, first, replayed)) == same
