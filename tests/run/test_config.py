import pytest
import torch
from torch.optim import lr_scheduler

from mpsoftmax.run.config import RunConfig


@pytest.mark.parametrize(
    ("options", "reference"),
    [
        ({"schedule": "cosine"}, lambda sgd: lr_scheduler.CosineAnnealingLR(sgd, 16)),
        ({"schedule": "polynomial", "power": 2}, lambda sgd: lr_scheduler.PolynomialLR(sgd, 16, 2)),
        (
            {"schedule": "step", "milestones": (0.5, 0.9)},
            lambda sgd: lr_scheduler.MultiStepLR(sgd, [10 - 4, 18 - 4]),
        ),
    ],
)
def test_the_rate_rises_and_then_decays_as_pytorchs_schedulers_do(options, reference):
    sgd = torch.optim.SGD([torch.zeros(1)], lr=0.4)
    scheduler = reference(sgd)
    expected = [0.1, 0.2, 0.3, 0.4]
    for _ in range(16):
        expected += scheduler.get_last_lr()
        sgd.step()
        scheduler.step()
    config = RunConfig(steps=20, lr=0.4, warmup=0.2, **options)
    assert [config.learning_rate(step, 20) for step in range(20)] == pytest.approx(expected)


def test_epochs_count_the_images_of_accumulated_passes():
    assert RunConfig(epochs=3, accumulate=2).total_steps(batches_per_epoch=10) == 15
    assert RunConfig(epochs=0.01).total_steps(batches_per_epoch=10) == 1
