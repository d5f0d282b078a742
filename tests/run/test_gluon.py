"""The Gluon learner, on a trunk of elementwise operators, which the CPU can run in float16."""

import numpy as np
import pytest
import torch

from mpsoftmax import ShardedSoftmaxHead
from mpsoftmax.gluon.compat import mx
from mpsoftmax.run import loss_scale
from mpsoftmax.run.config import RunConfig
from mpsoftmax.run.devices import Devices
from mpsoftmax.run.gluon import GluonLearner

CLASSES, WIDTH, ROWS, LR = 11, 8, 6, 0.05
_generator = np.random.default_rng(0)
WEIGHT = _generator.normal(size=(CLASSES, WIDTH)).astype(np.float32)
X = _generator.normal(size=(ROWS, WIDTH)).astype(np.float16)
Y = _generator.integers(0, CLASSES, ROWS)


class Gains(mx.gluon.HybridBlock):
    def __init__(self, first):
        super().__init__()
        self.gain = self.params.get("gain", shape=(1, WIDTH), init=mx.init.Constant(first))

    def hybrid_forward(self, F, x, gain):
        return F.broadcast_mul(x, gain)


class Learner(GluonLearner):
    """The trunk's gradient grows with `loudness`, while its first embeddings stay the same."""

    clips_head = True

    def __init__(self, contexts=2, precision="float32", loudness=1, **keys):
        config = RunConfig(steps=1, batch_size=ROWS, **keys)
        super().__init__(config, Devices("gluon", contexts, False))
        self.precision, self.x = precision, (X * loudness).astype(precision)
        trunk, head = Gains(1 / loudness), ShardedSoftmaxHead(CLASSES, WIDTH, self.ctx)
        trunk.cast(precision)
        trunk.initialize(ctx=self.ctx)
        head.initialize()
        head.set_weight(WEIGHT)
        self.train(trunk, head)

    def losses(self, batch):
        return self.head([self.trunk(x) for x in self.split(self.x)], self.split(Y))

    def skips(self, steps, lr=LR):
        return [self.step([None], lr)().skipped is not None for _ in range(steps)]

    def weights(self):
        return self.trunk.gain.data(self.ctx[-1]).asnumpy(), self.head.get_weight()


def assert_follows_torch(learner, steps, optimizer, tolerance, clip=np.inf, **settings):
    first = np.ones((1, WIDTH)), WEIGHT
    gain, weight = (torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in first)
    optimizer = optimizer([gain, weight], lr=LR, **settings)
    for _ in range(steps):
        optimizer.zero_grad()
        logits = torch.tensor(X).double() * gain @ weight.T
        torch.nn.functional.cross_entropy(logits, torch.tensor(Y)).backward()
        torch.nn.utils.clip_grad_norm_([gain, weight], clip)
        optimizer.step()
    for ours, theirs, start in zip(learner.weights(), (gain, weight), first):
        theirs = theirs.detach().numpy()
        assert np.linalg.norm(ours - theirs) < tolerance * np.linalg.norm(theirs - start)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("float16", 1e-2)])
@pytest.mark.parametrize("clip", [100, 1e-7])  # The second makes epsilon matter.
def test_adamw_is_pytorchs_also_across_a_resume(tmp_path, precision, tolerance, clip):
    keys = {"precision": precision, "optimizer": "adamw", "weight_decay": 0.3}
    if precision == "float16":
        clip = max(clip, 0.1)
    before, after = (Learner(contexts, clip_norm=clip, **keys) for contexts in (3, 2))
    before.skips(3)
    before.save(tmp_path)
    after.load(tmp_path)
    after.skips(3)
    assert_follows_torch(after, 6, torch.optim.AdamW, tolerance, clip, weight_decay=0.3)


@pytest.mark.parametrize("clip", [100, 0.5])
def test_a_growing_loss_scale_leaves_the_updates_alone(monkeypatch, clip):
    monkeypatch.setattr(loss_scale, "GROWTH_STEPS", 2)
    learner = Learner(precision="float16", clip_norm=clip)
    assert not any(learner.skips(8)) and learner._loss_scale.factor == 16
    assert_follows_torch(learner, 8, torch.optim.SGD, 1e-2, clip, momentum=0.9, weight_decay=5e-4)


def test_the_loss_scale_backs_off_grows_again_and_is_saved(monkeypatch, tmp_path):
    monkeypatch.setattr(loss_scale, "GROWTH_STEPS", 3)
    first, resumed = (Learner(precision="float16", loudness=2**14) for _ in range(2))
    skips = first.skips(12, lr=0)
    backoffs = skips.index(False)
    # Once it fits, every doubling overflows and is taken back.
    assert backoffs > 0 and skips[backoffs:] == ([False, False, False, True] * 3)[: 12 - backoffs]
    first.save(tmp_path)
    resumed.load(tmp_path)
    assert resumed._loss_scale == first._loss_scale
    assert resumed.skips(5, lr=0) == first.skips(5, lr=0)
