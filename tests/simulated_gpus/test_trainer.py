"""What the trainer and the job ask of the one Python thread that drives all GPUs."""

import numpy as np
import pytest

from mpsoftmax import ArcFace, ShardedTrainer
from mpsoftmax.face.data import Batch
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.training.gluon import GluonFaceLearner
from mpsoftmax.face.trunks.model import random_model
from mpsoftmax.gluon.adamw import AdamW
from mpsoftmax.run.devices import Devices
from tests.simulated_gpus.harness import count_operators, gpus, mx
from tests.simulated_gpus.test_head import make_batch, make_head


def test_the_job_waits_once_a_step_and_only_after_it_has_sent_the_next_batch(monkeypatch):
    config = FaceConfig(
        trunk="small", image_size=(16, 16), batch_size=8, steps=9, precision="mixed", clip_norm=5
    )
    model, devices = random_model(config.trunk_spec(), 0), Devices("gluon", 4, True)
    learner, events = GluonFaceLearner(model, 100, config, devices), []
    batch = Batch(np.zeros((8, 16, 16, 3), np.uint8), np.arange(8))
    learner.step([batch], 0.1)()

    def note(owner, name, event):
        plain = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: events.append(event) or plain(*a, **k))

    note(learner, "send", "send")
    for name in ("asnumpy", "wait_to_read", "_sync_copyfrom"):
        note(mx.nd.NDArray, name, "wait")
    outcomes = [learner.step([batch], 0.1) for _ in range(3)]
    assert all(outcome().skipped is None for outcome in outcomes)
    assert events == ["send", "send", "wait", "send", "wait", "wait"]


@pytest.mark.parametrize(
    ("optimizer", "dtype"), [(mx.optimizer.SGD, "float16"), (AdamW, "float32")]
)
def test_a_resnet_50_takes_at_most_80_operators_for_each_gpu(optimizer, dtype, tmp_path):
    """With clipping and `skip_nonfinite`, and counting the head's update and every copy."""
    ctx = gpus(4)
    head = make_head(ctx, 100, margin=ArcFace())
    trunk = mx.gluon.model_zoo.vision.resnet50_v1(classes=head.in_units)
    trunk.initialize(mx.init.Zero(), ctx)
    trunk.cast(dtype)
    trunk.hybridize()
    settings = {"momentum": 0.9} if optimizer is mx.optimizer.SGD else {}
    optimizer = optimizer(multi_precision=True, **settings)
    trainer = ShardedTrainer([trunk, head], optimizer, skip_nonfinite=True)

    def step():
        trainer.allreduce_grads()
        trainer.clip_grad_norm(5)
        trainer.update(1)

    _, ys = make_batch(ctx, 100)
    for _ in range(2):
        with mx.autograd.record():
            pixels = [mx.nd.zeros((len(y), 3, 32, 32), y.context, dtype) for y in ys]
            losses = head([trunk(x) for x in pixels], ys)
        mx.autograd.backward(losses)
        counts = count_operators(step, tmp_path)
    assert trainer.skipped is None and counts["multi_sum_sq"] > 0
    assert counts.total() <= 80 * len(ctx), counts
