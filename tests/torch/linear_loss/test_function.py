import math
from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from mpsoftmax.torch import linear_cross_entropy
from mpsoftmax.torch.linear_loss import chunks
from tests.torch.harness import DEVICE
from tests.torch.linear_loss.cases import (
    OPTIONS,
    Case,
    check,
    dense,
    errors,
    make_case,
    outcome,
)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", OPTIONS)
def test_it_equals_the_dense_model(name, reduction, engine):
    check(make_case(reduction=reduction, **OPTIONS[name]))


@pytest.mark.parametrize(("rows", "classes", "width"), [(1, 2, 1), (7, 300, 21), (9, 3, 48)])
def test_odd_sizes(rows, classes, width, engine):
    check(make_case(rows, classes, width, **OPTIONS["smoothed"]))


@pytest.mark.parametrize(
    "options", [{}, OPTIONS["smoothed"], {"softcap": 32.0}, {"softcap": 150.0}], ids=str
)
def test_huge_logits(options, engine):
    check(make_case(classes=150, spread=100.0, **options), tolerance=1e-4)


def test_pytorchs_options_are_accepted():
    check(make_case(), partial(linear_cross_entropy, options=None))
    if hasattr(torch.nn, "LinearCrossEntropyOptions"):
        options = torch.nn.LinearCrossEntropyOptions()
        check(make_case(), partial(linear_cross_entropy, options=options))


def test_rows_that_are_right_beyond_doubt_keep_their_smoothing(engine):
    case = make_case(label_smoothing=0.1)
    check(case._replace(x=case.matrix[case.labels.clamp(min=0)] * 100), tolerance=1e-4)


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_classes_masked_by_the_bias(softcap, engine):
    case = make_case(bias=True, softcap=softcap)
    case.bias[20:] = -math.inf
    check(case._replace(labels=case.labels.clamp(max=19)))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_err_about_as_much_as_a_dense_layer(dtype, name, reduction, engine):
    if engine == "triton" and DEVICE.type == "cpu" and (dtype, name) != (torch.float16, "capped"):
        pytest.skip("Triton's interpreter is slow, and its bfloat16 products are wrong")
    case = make_case(dtype=dtype, reduction=reduction, **OPTIONS[name])
    loss, *gradients = check(case, tolerance=torch.finfo(dtype).eps * 0.75)
    assert loss.dtype == torch.float32 and {g.dtype for g in gradients} == {dtype}


def test_a_loss_scale_saves_small_float16_gradients(engine):
    case = make_case(dtype=torch.float16)
    check(case._replace(x=case.x * 2**-12, matrix=case.matrix * 2**9), tolerance=1e-3, scale=2**8)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_autocast_multiplies_in_16_bits_and_keeps_the_gradients_types(reduction, products):
    case = make_case(dtype=torch.bfloat16, bias=True, reduction=reduction)
    case = case._replace(matrix=case.matrix.float(), bias=case.bias.float())
    function = torch.autocast(DEVICE.type, torch.bfloat16)(linear_cross_entropy)
    found = check(case, function, tolerance=4e-3)
    assert [a.dtype for a in found[1:]] == [torch.bfloat16, torch.float32, torch.float32]
    assert {a.dtype for pair in products for a in pair} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("frozen", "reduction", "each_chunk"),
    [
        ("", "mean", 3),
        ("matrix", "mean", 2),
        ("x", "sum", 2),
        ("x matrix", "sum", 1),
        ("", "none", 4),
    ],
)
def test_only_needed_products_run_on_the_callers_weight(frozen, reduction, each_chunk, products):
    x, matrix, _, labels, _ = make_case(rows=24, dtype=torch.bfloat16)
    x.requires_grad_("x" not in frozen.split()), matrix.requires_grad_("matrix" not in frozen)
    loss = linear_cross_entropy(x, matrix, labels, reduction=reduction)
    if loss.requires_grad:
        loss.sum().backward()
    # The 16 counted rows fill two of the three chunks.
    assert len(products) == 2 * each_chunk
    assert products[0][0].data_ptr() == matrix.data_ptr()


@pytest.mark.parametrize("learning", range(3), ids=["input", "matrix", "bias"])
def test_one_gradient_alone(learning, engine):
    case = make_case(**OPTIONS["smoothed"])
    leaf = case[learning].requires_grad_()
    linear_cross_entropy(*case[:2], case.labels, linear_bias=case.bias, **case.options).backward()
    expected = outcome(dense, case, torch.float64)[1 + learning] / math.cos(1)
    assert errors([leaf.grad], [expected])[0] < 2e-5


def test_a_second_backward_pass_leaves_the_first_gradients_alone(engine):
    case = make_case()
    leaves = [a.requires_grad_() for a in case[:2]]
    loss = linear_cross_entropy(*leaves, case.labels)
    first, second = (torch.autograd.grad(loss * k, leaves, retain_graph=True) for k in (3, 5))
    expected = [g / math.cos(1) for g in outcome(dense, case, torch.float64)[1:]]
    assert max(errors([*first, *second], [g * k for k in (3, 5) for g in expected])) < 2e-5
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, leaves, create_graph=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    case = make_case()
    x, matrix = (a.requires_grad_() for a in case[:2])
    loss = checkpoint(linear_cross_entropy, x, matrix, case.labels, use_reentrant=reentrant)
    (loss * math.cos(1)).backward()
    assert (
        max(errors([loss.detach(), x.grad, matrix.grad], outcome(dense, case, torch.float64)))
        < 2e-5
    )


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_it_compiles_as_one_graph(reduction, backend):
    torch.compiler.reset()
    compiled = torch.compile(linear_cross_entropy, fullgraph=True, backend=backend)
    for rows, z_loss in ((19, 0.01), (11, 0.02)):
        options = OPTIONS["smoothed"] | {"z_loss": z_loss}
        check(make_case(rows, reduction=reduction, **options), compiled)


def test_any_leading_shape_and_layout():
    x, matrix, _, labels, _ = make_case(rows=24)
    expected = dense(x.double(), matrix.double(), labels, reduction="none").view(4, 6)
    losses = partial(linear_cross_entropy, linear_weight=matrix.T.contiguous().T, reduction="none")
    found = losses(x.view(4, 6, 16)[:, :-1], target=labels.view(4, 6).int()[:, :-1])
    one = losses(x[0], target=labels[0], ignore_index=None)
    assert max(errors([found, one], [expected[:, :-1], expected[0, 0]])) < 2e-5


@pytest.mark.skipif(not hasattr(functional, "linear_cross_entropy"), reason="new in PyTorch 2.13")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("positions", [(), (2, 3)], ids=str)
def test_it_equals_pytorchs_function_with_every_shared_argument(positions, reduction):
    torch.manual_seed(0)
    arrays = (torch.randn(shape) for shape in ((9, 4), (5, *positions, 4), (5, *positions)))
    options = {"reduction": reduction, "ignore_index": 2, "label_smoothing": 0.1}
    case = Case(*arrays, torch.randint(5, (9, *positions)), options | {"weight": torch.rand(5)})
    found, expected = (
        outcome(f, case) for f in (linear_cross_entropy, functional.linear_cross_entropy)
    )
    assert max(errors(found, expected)) < 2e-5


@pytest.mark.parametrize("rows", [0, 9])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_no_counted_row_gives_what_pytorch_gives(reduction, rows, engine):
    case = make_case(rows, bias=True, reduction=reduction)
    case.labels[:] = -100

    def plain(x, matrix, labels, linear_bias, reduction):
        logits = functional.linear(x, matrix, linear_bias)
        return functional.cross_entropy(logits, labels, reduction=reduction)

    found, expected = outcome(linear_cross_entropy, case), outcome(plain, case)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_one_class_has_no_loss(engine):
    assert not any(a.any() for a in outcome(linear_cross_entropy, make_case(classes=1)))


def test_a_nan_reaches_the_loss(engine):
    x, matrix, _, labels, _ = make_case()
    matrix[30, 2] = math.nan
    assert linear_cross_entropy(x, matrix, labels).isnan()


def test_without_the_host_every_row_is_computed_and_a_bad_label_gives_nan(engine, monkeypatch):
    monkeypatch.setattr("mpsoftmax.torch.linear_loss.labels.capturing", lambda _: True)
    case = make_case()
    check(case)
    case.labels[3] = 37
    losses = linear_cross_entropy(*case[:2], case.labels, reduction="none")
    assert losses.isnan().nonzero().tolist() == [[3]]


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_labels():
    case, graph = make_case(300, dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        check(case, tolerance=6e-3)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        found = outcome(linear_cross_entropy, case)
    case.labels[1::3] = 5
    graph.replay()
    assert max(errors(found, outcome(dense, case, torch.float64))) < 6e-3


@pytest.mark.gpu
@pytest.mark.parametrize("spread", [3.0, 30.0])
@pytest.mark.parametrize("name", OPTIONS)
def test_many_tiles_and_chunks_repeat_bit_for_bit(name, spread, monkeypatch):
    monkeypatch.setitem(chunks.CHUNK_BYTES, "triton", 2**25)
    case = make_case(1500, 50_257, 768, torch.bfloat16, spread, **OPTIONS[name])
    first = check(case, tolerance=6e-3)
    assert all(map(torch.equal, first, outcome(linear_cross_entropy, case)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": torch.tensor([0, 5, 1])}, ValueError, "label 5 in row 1"),
        ({"target": torch.tensor([0, 1, -1])}, ValueError, "label -1 in row 2"),
        ({"target": torch.zeros(3, 5)}, TypeError, "class indices"),
        ({"target": torch.tensor([0, 1])}, ValueError, r"target must have shape \(3,\)"),
        ({"target": [0, 1, 2]}, TypeError, "target must be a tensor"),
        ({"input": torch.zeros(3, 4).half()}, TypeError, "cast one, or use autocast"),
        ({"input": torch.zeros(3, 4).double()}, TypeError, "not torch.float64"),
        ({"linear_weight": torch.zeros(4)}, ValueError, r"\(classes, width\)"),
        ({"input": torch.zeros(3, 2)}, ValueError, r"input must have shape \(3, 4\)"),
        ({"linear_bias": torch.zeros(4)}, ValueError, r"linear_bias must have shape \(5,\)"),
        ({"weight": torch.ones(5, device="meta")}, ValueError, "weight is on meta"),
        ({"weight": torch.ones(5, requires_grad=True)}, ValueError, "detach it"),
        ({"reduction": "max"}, ValueError, "reduction must be one of"),
        ({"softcap": 0}, ValueError, "softcap must be"),
        ({"options": {}}, TypeError, "options must be None or"),
        ({"gradient_samples": 0}, ValueError, "gradient_samples must be"),
        ({"z_loss": -1}, ValueError, "z_loss must be"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    good = {
        "input": torch.zeros(3, 4),
        "linear_weight": torch.zeros(5, 4),
        "target": torch.arange(3),
    }
    with pytest.raises(error, match=message):
        linear_cross_entropy(**good | change)
