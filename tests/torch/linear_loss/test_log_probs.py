import math
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mpsoftmax.torch import linear_log_probs
from mpsoftmax.torch.linear_loss import chunks
from tests.torch.harness import DEVICE
from tests.torch.linear_loss.cases import (
    check_log_probs,
    dense_log_probs,
    errors,
    make_case,
    use_engine,
    with_targets,
)

EVERYTHING = {"bias": True, "softcap": 4.0, "temperature": 0.7, "ignore_index": 1}


@pytest.mark.parametrize("used", range(3), ids=["log_probs", "entropy", "logsumexp"])
def test_each_result_has_the_dense_gradients(used, engine):
    check_log_probs(make_case(rows=11, bias=True, temperature=1.5), used=[used])


@pytest.mark.parametrize(
    ("rows", "classes", "width", "targets"), [(1, 2, 1, 1), (7, 300, 21, 5), (10, 3, 48, 7)]
)
def test_odd_sizes_with_repeated_targets(rows, classes, width, targets, engine):
    case = make_case(rows, classes, width, **EVERYTHING | {"ignore_index": -1})
    check_log_probs(with_targets(case, targets))


@pytest.mark.parametrize("options", [{}, {"temperature": 0.05}, {"softcap": 150.0}], ids=str)
def test_huge_logits(options, engine):
    spread = 100 * options.get("temperature", 1)
    check_log_probs(make_case(8, classes=150, spread=spread, **options), tolerance=1e-4)


@pytest.mark.parametrize(("softcap", "mask"), [(None, -math.inf), (2.0, -math.inf), (None, -3e38)])
def test_classes_masked_by_the_bias(softcap, mask, engine):
    case = make_case(8, classes=100, bias=True, softcap=softcap, temperature=0.5)
    case.bias[:70] = mask
    check_log_probs(case._replace(labels=case.labels.clamp(min=70)))


def test_a_masked_target_has_no_probability_and_spoils_no_gradient(engine):
    x, matrix, bias, labels, _ = make_case(5, bias=True)
    bias[labels[0]] = -math.inf
    found = linear_log_probs(x.requires_grad_(), matrix, labels, linear_bias=bias)
    assert found.log_probs[0] == -math.inf
    expected = dense_log_probs(x.double(), matrix.double(), labels, linear_bias=bias.double())
    gradients = [torch.autograd.grad((r[0].exp() + r[1]).sum(), x)[0] for r in (found, expected)]
    assert errors(gradients[:1], gradients[1:])[0] < 2e-5


def test_the_first_of_equal_classes_is_the_best_and_no_probability_exceeds_1(engine):
    x, matrix, *_ = make_case(8, classes=150, spread=300.0)
    best = (x @ matrix.T).argmax(1)
    assert torch.equal(linear_log_probs(x, matrix.repeat(2, 1), best).argmax, best)
    assert linear_log_probs(x, matrix, best).log_probs.max() == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_err_about_as_much_as_a_dense_layer(dtype, engine):
    if engine == "triton" and DEVICE.type == "cpu" and dtype == torch.bfloat16:
        pytest.skip("the bfloat16 products of Triton's interpreter are wrong")
    case = with_targets(make_case(11, dtype=dtype, **EVERYTHING), 3)
    found = check_log_probs(case, tolerance=torch.finfo(dtype).eps * 0.75)
    assert [a.dtype for a in found] == [torch.float32] * 3 + [dtype] * 3


@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
def test_the_tiling_of_each_card(options, tiling, monkeypatch):
    use_engine(monkeypatch, "triton")
    monkeypatch.setattr(chunks, "rows_per_chunk", lambda *_: 256)
    check_log_probs(make_case(130, 300, 80, torch.float16, **options), tolerance=1e-3)


def test_the_gradients_of_likely_targets_survive_bfloat16(products):
    case = make_case(dtype=torch.bfloat16)
    case = case._replace(x=case.matrix[case.labels.clamp(min=0)] * 2)
    x = case.x.requires_grad_()
    found, expected = (
        torch.autograd.grad(f(x.to(dtype), case.matrix.to(dtype), case.labels)[0].sum(), x)
        for f, dtype in ((linear_log_probs, x.dtype), (dense_log_probs, torch.float64))
    )
    assert errors(found, expected)[0] < 6e-3


def test_small_float16_derivatives_do_not_vanish(products):
    case = make_case(classes=2000, spread=1.0, dtype=torch.float16)
    function = torch.autocast(DEVICE.type, torch.float16)(linear_log_probs)
    case = case._replace(x=case.x.float(), matrix=case.matrix.float())
    check_log_probs(case, function, tolerance=1e-3, scale=1e-7)


def test_autocast_multiplies_in_16_bits_and_keeps_the_gradients_types(products):
    case = make_case(dtype=torch.bfloat16, bias=True)
    case = case._replace(matrix=case.matrix.float(), bias=case.bias.float())
    function = torch.autocast(DEVICE.type, torch.bfloat16)(linear_log_probs)
    found = check_log_probs(case, function, tolerance=4e-3)
    assert [a.dtype for a in found[3:]] == [torch.bfloat16, torch.float32, torch.float32]
    assert {a.dtype for pair in products for a in pair} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("learning", "each_chunk"), [("x matrix", 4), ("x", 3), ("matrix", 3), ("", 1)]
)
def test_only_needed_products_run(learning, each_chunk, products):
    x, matrix, _, labels, _ = make_case(rows=16)
    x.requires_grad_("x" in learning.split()), matrix.requires_grad_("matrix" in learning)
    with torch.no_grad():
        assert not linear_log_probs(x, matrix, labels).entropy.requires_grad
    assert len(products) == 2
    if learning:
        linear_log_probs(x, matrix, labels).entropy.sum().backward()
        assert len(products) == 2 + 2 * each_chunk


def test_activation_checkpointing():
    check_log_probs(make_case(), partial(checkpoint, linear_log_probs, use_reentrant=False))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_it_compiles_as_one_graph(backend):
    torch.compiler.reset()
    compiled = torch.compile(linear_log_probs, fullgraph=True, backend=backend)
    for rows, temperature in ((19, 0.7), (11, 0.8)):
        case = make_case(rows, **EVERYTHING | {"temperature": temperature})
        check_log_probs(with_targets(case, 3), compiled)


def test_any_leading_shape_and_layout(engine):
    case = with_targets(make_case(rows=8), 3)
    x, labels = case.x.view(2, 4, 16)[:, :-1], case.labels.view(2, 4, 3)[:, :-1]
    case = case._replace(matrix=case.matrix.T.contiguous().T)
    for rows, targets in ((x, labels), (x, labels[..., 2]), (x[0, 0], labels[0, 0, 0])):
        check_log_probs(case._replace(x=rows, labels=targets))


@pytest.mark.parametrize("shape", [(0,), (0, 2), (3, 0)], ids=str)
def test_no_rows_or_no_targets(shape, engine):
    matrix = torch.zeros(5, 4, device=DEVICE, requires_grad=True)
    found = linear_log_probs(matrix.new_ones(shape[0], 4), matrix, matrix.new_zeros(shape).int())
    assert [a.shape for a in found] == [shape, *[shape[:1]] * 3]
    found.logsumexp.sum().backward()
    torch.testing.assert_close(matrix.grad, torch.full_like(matrix, shape[0] / 5))


def test_a_nan_reaches_the_results(engine):
    x, matrix, _, labels, _ = make_case(rows=1)
    matrix[30, 2] = math.nan
    *results, argmax = linear_log_probs(x, matrix, labels)
    assert torch.cat(results).isnan().all() and 0 <= argmax < 37


def test_without_the_host_a_bad_target_gives_nan(engine, monkeypatch):
    monkeypatch.setattr("mpsoftmax.torch.linear_loss.labels.capturing", lambda _: True)
    x, matrix, _, labels, _ = with_targets(make_case(rows=5), 2)
    labels[3, 1] = 37
    assert linear_log_probs(x, matrix, labels).log_probs.isnan().nonzero().tolist() == [[3, 1]]


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, EVERYTHING | {"softcap": 30.0}], ids=["plain", "capped"])
def test_many_tiles_and_chunks_repeat_bit_for_bit_in_a_cuda_graph(options, monkeypatch):
    monkeypatch.setitem(chunks.CHUNK_BYTES, "triton", 2**25)
    case = with_targets(make_case(1500, 50_257, 768, torch.bfloat16, **options), 4)
    x, matrix = (a.requires_grad_() for a in case[:2])

    def step():
        found = linear_log_probs(x, matrix, case.labels, linear_bias=case.bias, **case.options)
        return *found, *torch.autograd.grad(sum(a.sum() for a in found[:3]), (x, matrix))

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        check_log_probs(case, tolerance=6e-3)
        first = [a.detach() for a in step()]
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    graph.replay()
    assert all(map(torch.equal, first, replayed))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": torch.tensor([[0, 1], [2, 3], [4, 5]])}, ValueError, "label 5 in row 2"),
        ({"target": torch.zeros(2, 3).long()}, ValueError, r"target must have shape \(3, 3\)"),
        ({"target": torch.zeros(3, 5)}, TypeError, "class indices"),
        ({"linear_weight": torch.zeros(5, 2, 4)}, ValueError, r"\(classes, width\)"),
        ({"temperature": 0}, ValueError, "temperature must be"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    good = {"linear_weight": torch.zeros(5, 4), "target": torch.arange(3)}
    with pytest.raises(error, match=message):
        linear_log_probs(torch.zeros(3, 4), **good | change)
