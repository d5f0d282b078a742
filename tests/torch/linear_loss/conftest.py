import pytest

from mpsoftmax.engines.tensor_ops import TensorOps
from tests.torch.harness import ENGINES
from tests.torch.linear_loss.cases import use_engine


@pytest.fixture(params=ENGINES)
def engine(request, monkeypatch):
    use_engine(monkeypatch, request.param)
    return request.param


@pytest.fixture
def products(monkeypatch):
    """Each product's operands. The native engine computes all of them in this way."""
    use_engine(monkeypatch, "native")
    seen, matmul = [], TensorOps.matmul

    def record(self, a, b, *arguments, **options):
        seen.append((a, b))
        return matmul(self, a, b, *arguments, **options)

    monkeypatch.setattr(TensorOps, "matmul", record)
    return seen
