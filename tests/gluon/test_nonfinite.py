import copy
import gc
import sys
import weakref

import numpy as np
import pytest

pytest.importorskip("mxnet")

from mpsoftmax import AdaFace, ArcFace, ShardedTrainer
from mpsoftmax.gluon.compat import mx
from tests.gluon.models import BATCH, CLASSES, WIDTH, HalfTrunk, Model, batch, normed_trunk, start
from tests.reference import assert_close

SGD = {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.01}


def poisoned(value=np.nan):
    x, y = batch(9)
    x[-1, 0] = value
    return x, y


@pytest.mark.parametrize(
    ("optimizer", "options", "hybridize"),
    [
        ("sgd", {"margin": AdaFace()}, False),
        ("adam", {"use_bias": True}, True),
        ("lars", {"margin": ArcFace()}, True),
        ("adam", {"sample_rate": 0.5}, False),
        ("sgd", {"margin": AdaFace(), "engine": "triton"}, False),
    ],
)
def test_a_bad_batch_changes_nothing(optimizer, options, hybridize):
    settings = SGD if optimizer != "adam" else None
    model = Model(2, optimizer, settings, trunk=normed_trunk, skip=True, **options)
    model.trunk.hybridize(hybridize, static_alloc=True, static_shape=True)
    before = model.train([0]).everything()
    assert model.trainer.skipped is None
    model.backward(*poisoned())
    model.trainer.step(BATCH)
    assert model.trainer.skipped == "the embeddings on cpu(1)"
    np.testing.assert_equal(model.everything(), before)
    after = model.train([1]).everything()
    assert model.trainer.skipped is None
    assert all(np.isfinite(array).all() for array in after[:-2])
    assert not np.array_equal(after[0], before[0])


@pytest.mark.parametrize("grad_req", ["write", "add"])
def test_a_run_with_skipped_steps_equals_one_without_those_batches(grad_req):
    def run(bad_steps):
        model = Model(2, "adam", trunk=normed_trunk, skip=True, margin=AdaFace())
        parameters = [*model.trunk.collect_params().values(), *model.head.params.values()]
        for parameter in parameters:
            parameter.grad_req = grad_req
        for step in range(2):
            for second in [poisoned(np.inf)] * bad_steps + [batch(step + 5)]:
                model.backward(*batch(step))
                model.backward(*second)
                model.trainer.step(BATCH)
                for parameter in parameters:
                    parameter.zero_grad()
        return model.everything()

    np.testing.assert_equal(run(2), run(0))


def test_a_replaced_trainer_leaves_nothing_in_the_trunk():
    model = Model(1, trunk=normed_trunk, skip=True).train([0])
    model.backward(*poisoned())
    model.trainer.step(BATCH)
    old = weakref.ref(model.trainer._monitor)
    model.trainer = ShardedTrainer([model.trunk, model.head], "adam", skip_nonfinite=True)
    twin, x = copy.deepcopy(model.train([1]).trunk), mx.nd.array(batch(0)[0])
    assert_close(twin(x).asnumpy(), model.trunk(x).asnumpy())
    gc.collect()
    assert old() is None


def test_statistics_loaded_since_the_last_step_survive_a_skip():
    model = Model(2, trunk=normed_trunk, skip=True).train([0])
    for number, array in enumerate(model.trunk[1].running_mean.list_data()):
        array[:] = number + 7
    before = model.everything()
    model.backward(*poisoned())
    model.trainer.step(BATCH)
    np.testing.assert_equal(model.everything(), before)


def test_statistics_that_overflow_under_a_finite_loss_are_caught():
    model = Model(2, trunk=normed_trunk, skip=True).train([0])
    before = model.everything()
    assert np.isfinite(model.backward(*batch(1))).all()
    model.trunk[1].running_var.data(mx.cpu(1))[0] = np.inf
    model.trainer.step(BATCH)
    assert model.trainer.skipped == "the running statistics on cpu(1)"
    np.testing.assert_equal(model.everything(), before)


def spoil_a_class(model):
    weight = start(CLASSES, WIDTH)
    weight[-1] = np.nan
    model.head.set_weight(weight)
    model.backward(*batch(0))
    return "the loss on cpu(0)"


def spoil_the_objective(model):
    model.backward(*batch(0), objective=lambda losses: [*losses[:-1], losses[-1] * np.inf])
    return "the head's gradient on cpu(0)"


def spoil_the_trunks_gradient(model):
    model.backward(*batch(0))
    model.trunk[0].weight.grad(mx.cpu(1))[0, 0] = np.inf
    return f"the gradient of {model.trunk[0].weight.name}"


@pytest.mark.parametrize("clip", [None, {}, {"shards": False}])
@pytest.mark.parametrize("spoil", [spoil_a_class, spoil_the_objective, spoil_the_trunks_gradient])
def test_it_says_where_and_waits_once(spoil, clip, monkeypatch):
    model = Model(2, trunk=normed_trunk, skip=True)
    place, waits, asnumpy = spoil(model), [], mx.nd.NDArray.asnumpy
    monkeypatch.setattr(mx.nd.NDArray, "asnumpy", lambda a: waits.append(a) or asnumpy(a))
    model.trainer.allreduce_grads()
    if clip is not None:
        model.trainer.clip_grad_norm(1, **clip)
    model.trainer.update(BATCH)
    assert (model.trainer.skipped, len(waits)) == (place, 1)


@pytest.mark.parametrize("spoil", [spoil_a_class, spoil_the_objective])
def test_an_unstored_gradient_is_judged_by_its_factors(spoil):
    model = Model(3, skip=True, engine="triton")
    place, before = spoil(model), model.head.get_weight()
    model.trainer.step(BATCH)
    assert model.trainer.skipped == place
    np.testing.assert_equal(model.head.get_weight(), before)


def test_clipping_can_leave_the_shards_out():
    plain, model = Model(2).train([0]), Model(2)
    model.backward(*batch(0))
    model.trainer.allreduce_grads()
    gradient = model.trunk.weight.grad(mx.cpu()).asnumpy()
    norm = model.trainer.clip_grad_norm(1, shards=False).asnumpy()
    assert_close(norm, [np.linalg.norm(gradient)])
    assert_close(model.trunk.weight.grad(mx.cpu(1)).asnumpy(), gradient / norm)
    model.trainer.update(BATCH)
    assert np.array_equal(model.head.get_weight(), plain.head.get_weight())


def test_an_unused_parameters_old_nan_does_not_skip_for_ever():
    model = Model(1, skip=True)
    model.backward(*poisoned())
    model.trainer.step(BATCH)
    with mx.autograd.record():
        loss = model.head(mx.nd.ones((2, WIDTH)), mx.nd.arange(2))
    loss.backward()
    model.trainer.step(2, ignore_stale_grad=True)
    assert model.trainer.skipped is None


def float32_trunk(ctx):
    return HalfTrunk(ctx, "float32")


def cast_trunk(ctx):
    trunk = HalfTrunk(ctx)
    trunk.cast("float16")
    return trunk


def assert_follows(model, expected, gain=None):
    """Float16 rounds each embedding and gradient to 1 in 2048."""
    weight, gain = start(CLASSES, WIDTH), model.trunk_values()[0] if gain is None else gain
    assert_close(model.head.get_weight() - weight, expected.head.get_weight() - weight, 2e-3)
    assert_close(gain - 1, expected.trunk_values()[0] - 1, 5e-3)


@pytest.mark.parametrize("optimizer", ["sgd", "nag", "adam", "lamb", "lars"])
def test_a_cast_trunk_keeps_float32_master_weights(optimizer, tmp_path):
    """Each step moves the gain by less than float16 can hold."""
    rate = {"sgd": 1e-3, "nag": 1e-3, "lars": 0.1}.get(optimizer, 1e-4)
    settings = {"learning_rate": rate, "multi_precision": True}
    first = Model(2, optimizer, settings, trunk=cast_trunk).train(range(2))
    first.trainer.save_states(tmp_path)
    model = Model(3, optimizer, settings, trunk=cast_trunk)
    model.trainer.load_states(tmp_path)
    model.head.set_weight(first.head.get_weight())
    model.head.cast("float16")
    state = model.train(range(2, 4)).trainer._updaters[2].states[0]
    master = state[0 if optimizer in ("adam", "lamb") else 1].asnumpy()
    assert (master.dtype, model.trunk.gain.dtype) == (np.float32, "float16")
    assert_follows(
        model, Model(1, optimizer, settings, trunk=float32_trunk).train(range(4)), master
    )


@pytest.fixture
def amp():
    """`amp.init()` replaces MXNet's operators for good, so this puts them back."""
    from mxnet.contrib import amp

    prefixes = ("mxnet.ndarray", "mxnet.symbol", "mxnet.contrib.amp.amp")
    before = [(vars(m), dict(vars(m))) for n, m in sys.modules.items() if n.startswith(prefixes)]
    yield amp
    for names, values in before:
        names.update(values)


def scaled_step(amp, model, step, unscale=False, max_norm=None):
    def objective(losses):
        with amp.scale_loss(losses, model.trainer) as scaled:
            return scaled

    model.backward(*batch(step), objective=objective if amp else lambda losses: losses)
    model.trainer.allreduce_grads()
    if unscale:
        amp.unscale(model.trainer)
    if max_norm:
        model.trainer.clip_grad_norm(max_norm)
    model.trainer.update(BATCH)


@pytest.mark.parametrize(
    ("options", "unscale", "max_norm"),
    [
        ({"margin": ArcFace(scale=8)}, False, None),
        ({"use_bias": True}, False, 2),
        ({"sample_rate": 0.5}, True, 2),
        ({"engine": "triton", "compute_dtype": "float32"}, True, None),
    ],
)
def test_amp_lowers_its_scale_and_then_follows_float32(amp, options, unscale, max_norm, tmp_path):
    expected = Model(2, "sgd", SGD, trunk=float32_trunk, **options)
    for step in range(2):
        scaled_step(None, expected, step, max_norm=max_norm)
    amp.init()
    model = Model(2, "sgd", SGD, trunk=HalfTrunk, **options)
    amp.init_trainer(model.trainer)
    scaled_step(amp, model, 0, unscale, max_norm)
    assert model.trainer.skipped == f"the gradient of {model.trunk.gain.name}"
    assert np.array_equal(model.head.get_weight(), start(CLASSES, WIDTH))
    scaler = model.trainer._amp_loss_scaler
    assert scaler._next_loss_scale == 2**15

    scaler._loss_scale = scaler._next_loss_scale = 2.0**8
    model.trainer.save_states(tmp_path)
    model = Model(2, "sgd", SGD, trunk=HalfTrunk, **options)
    amp.init_trainer(model.trainer)
    model.trainer.load_states(tmp_path)
    for step in range(2):
        scaled_step(amp, model, step, unscale, max_norm)
        assert model.trainer.skipped is None
    assert_follows(model, expected)


@pytest.mark.parametrize("options", [{"margin": AdaFace()}, {"label_smoothing": 0.1}])
def test_amp_leaves_the_heads_own_operators_alone(amp, options):
    def run():
        model = Model(3, "lamb", trunk=float32_trunk, **options).train(range(2))
        classes, scores = model.head.predict(model.embed(batch(0)[0]), 3)
        return [*model.everything(), classes[0].asnumpy(), scores[0].asnumpy()]

    expected = run()
    amp.init()
    np.testing.assert_equal(run(), expected)
