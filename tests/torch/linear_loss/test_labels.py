import pytest
import torch

from mpsoftmax.torch.linear_loss.labels import counted_first
from tests.torch.harness import DEVICE, ENGINES


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("rows", "ignored_share"), [(1, 0), (7, 1), (2048, 0.5), (4500, 0.3), (4500, 0)]
)
def test_counted_rows_come_first_and_keep_their_order(rows, ignored_share, engine):
    generator = torch.Generator().manual_seed(rows)
    table = torch.randint(2**40, (rows, 2), generator=generator)
    table[torch.rand(rows, generator=generator) < ignored_share] = -100
    labels = table[:, 1].tolist()
    order = counted_first(table.to(DEVICE)[:, 1], -100, 9, engine)
    places = sorted(range(rows), key=lambda row: labels[row] == -100)
    assert order.counted.tolist() == [label != -100 for label in labels]
    assert order.places.tolist() == places
    assert order.targets.tolist() == [labels[place] - 9 for place in places]
