import numpy as np
import pytest

from mpsoftmax import AdaFace, ArcFace
from tests.gluon.harness import ShardedSoftmaxHead, cpus, make_head, mx, split
from tests.reference import make_problem

CTX, PROBLEM = cpus(2), make_problem(4, 300, 8)
X, Y = PROBLEM.x, PROBLEM.y


@pytest.mark.parametrize(
    ("inputs", "kind", "message"),
    [
        (lambda: (split(X, CTX), split(np.array([0, 1, 300, 2]), CTX)), ValueError, "300 in row 2"),
        (lambda: (split(X, CTX), split(np.array([0, -1, 3, 2]), CTX)), ValueError, "-1 in row 1"),
        (lambda: (split(X, CTX), split(np.array([0, 1, 3, 2.5]), CTX)), ValueError, "2.5 in row 3"),
        (lambda: (split(X, CTX), split(Y * np.nan, CTX)), ValueError, "nan in row 0"),
        (lambda: (split(X, CTX), split(Y.astype("uint8"), CTX)), TypeError, "uint8 .* 256"),
        (lambda: (split(X[:, :7], CTX), split(Y, CTX)), ValueError, r"8\), not \(2, 7\)"),
        (lambda: (split(X, CTX), split(Y[:3], CTX)), ValueError, r"\(2,\), not \(1,\)"),
        (lambda: (split(X, CTX), split(Y, CTX[:1])), ValueError, "2 contexts .* labels, not 1"),
        (lambda: (split(X, CTX[::-1]), split(Y, CTX)), ValueError, r"\[0\] is on cpu\(1\)"),
        (lambda: (split(X, CTX), split(Y, [mx.cpu()] * 2)), ValueError, r"labels\[1\] is on cpu"),
        (lambda: (split(X.astype("int32"), CTX), split(Y, CTX)), TypeError, "not int32"),
        (lambda: (np.split(X, 2), split(Y, CTX)), TypeError, "not ndarray"),
    ],
)
def test_bad_call(inputs, kind, message):
    head, arrays = make_head(PROBLEM, CTX), inputs()
    with pytest.raises(kind, match=message), mx.autograd.record():
        head(*arrays)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"num_classes": 1}, ValueError, "1 classes cannot fill 2 shards"),
        ({"num_classes": 9.5}, TypeError, "9.5"),
        ({"in_units": 0}, ValueError, "not 0"),
        ({"ctx": [0, 1]}, TypeError, r"\[0, 1\]"),
        ({"margin": 0.5}, TypeError, "0.5"),
        ({"margin": ArcFace(), "use_bias": True}, ValueError, "bias needs margin=None"),
        ({"margin": AdaFace(), "normalize_embeddings": False}, ValueError, "AdaFace"),
        ({"sample_rate": 0}, ValueError, r"sample_rate .* \(0, 1\]"),
        ({"label_smoothing": 2}, ValueError, "not 2"),
        ({"engine": "cuda"}, ValueError, "'cuda'"),
        ({"compute_dtype": "int8"}, ValueError, "'int8'"),
        ({"compute_dtype": "bfloat16"}, ValueError, "needs engine='triton'"),
        ({"memory_budget": -1}, ValueError, "not -1"),
    ],
)
def test_bad_option(options, kind, message):
    with pytest.raises(kind, match=message):
        ShardedSoftmaxHead(**{"num_classes": 9, "in_units": 4, "ctx": CTX, **options})


def test_bad_use():
    head = make_head(PROBLEM, CTX)
    with pytest.raises(ValueError, match=r"\(300, 8\), not \(8, 300\)"):
        head.set_weight(PROBLEM.weight.T)
    with pytest.raises(ValueError, match="without a bias"):
        head.get_bias()
    with pytest.raises(ValueError, match="k is 301"):
        head.predict(split(X, CTX), 301)
    with pytest.raises(RuntimeError, match=r"head\.initialize"):
        ShardedSoftmaxHead(300, 8, CTX)(split(X, CTX), split(Y, CTX))
    np.testing.assert_array_equal(head.get_weight(), PROBLEM.weight)
