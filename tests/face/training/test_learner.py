import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mpsoftmax.face.data import Batch
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.training.learner import make_learner
from mpsoftmax.face.trunks.model import random_model
from mpsoftmax.face.trunks.torch import Trunk
from mpsoftmax.run.devices import Devices

CLASSES, LR = 11, 0.05


def start(framework, **options):
    config = FaceConfig(
        steps=3,
        batch_size=8,
        trunk="small",
        embedding_size=8,
        image_size=(16,),
        loss="cosface",
        **options,
    )
    model = random_model(config.trunk_spec(), seed=0)
    generator = np.random.default_rng(0)
    steps = [
        [
            Batch(
                generator.integers(0, 256, (8, 16, 16, 3), np.uint8),
                generator.integers(0, CLASSES, 8),
            )
            for _ in range(config.accumulate)
        ]
        for _ in range(config.steps)
    ]
    return make_learner(model, CLASSES, config, Devices(framework, 1, False)), model, steps


def dense_run(model, weight, steps, clip_norm):
    """The same steps in float64, with a plain matrix."""
    trunk = Trunk(model).double()
    weight = torch.tensor(weight, dtype=torch.float64, requires_grad=True)
    weights = [*trunk.parameters(), weight]
    sgd = torch.optim.SGD(weights, LR, momentum=0.9, weight_decay=5e-4)
    losses = []
    for batches in steps:
        loss = 0
        for images, labels in batches:
            embeddings = trunk(torch.tensor(images).permute(0, 3, 1, 2).double())
            cosines, labels = F.normalize(embeddings) @ F.normalize(weight).T, torch.tensor(labels)
            logits = 64 * (cosines - 0.4 * F.one_hot(labels, CLASSES))
            loss += F.cross_entropy(logits, labels) / len(batches)
        sgd.zero_grad()
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(trunk.parameters(), clip_norm) > clip_norm
        sgd.step()
        losses.append(loss.item())
    return losses, trunk.to_model().weights["fc.weight"], weight.detach().numpy()


def relative_error(value, reference):
    return np.linalg.norm(value - reference) / np.linalg.norm(reference)


@pytest.mark.parametrize("framework", ["gluon", "torch"])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_accumulated_and_clipped_steps_equal_a_dense_models(framework, accumulate):
    learner, model, steps = start(framework, accumulate=accumulate, clip_norm=2)
    first_head, first_fc = learner.head.get_weight(), model.weights["fc.weight"]
    losses, fc, head = dense_run(model, first_head, steps, clip_norm=2)
    assert [learner.step(step, LR)().loss for step in steps] == pytest.approx(losses, rel=1e-4)
    assert relative_error(learner.head.get_weight() - first_head, head - first_head) < 1e-4
    trained_fc = learner.model().weights["fc.weight"]
    assert relative_error(trained_fc - first_fc, fc - first_fc) < 1e-3


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_16_bit_trunk_fits_a_batch(precision):
    learner, _, steps = start("torch", precision=precision, clip_norm=5)
    exact, _, _ = start("torch")
    first, expected = (each.step(steps[0], 0)().loss for each in (learner, exact))
    assert 0 < abs(first / expected - 1) < 0.02
    for _ in range(40):  # Float16 skips the first few, until its loss scale has come down.
        last = learner.step(steps[0], LR)().loss
    assert last < first / 2
