import functools
import tracemalloc

import numpy as np
import pytest

pytest.importorskip("mxnet")

from mpsoftmax import ShardedSoftmaxHead, ShardedTrainer
from mpsoftmax.gluon.compat import mx
from tests.gluon.models import BATCH, CLASSES, FEATURES, WIDTH, Model, batch, linear_trunk, start
from tests.reference import assert_close

OPTIMIZERS = {
    "sgd": {"momentum": 0.9},
    "nag": {"momentum": 0.9},
    "adam": {},
    "adagrad": {},
    "rmsprop": {},
    "ftml": {},
    "ftrl": {"lamda1": 0.001},
    "signum": {"wd_lh": 0.01},
    "lamb": {},
    "lars": {"momentum": 0.9, "eta": 0.5},
}
VARIANTS = [
    ("rmsprop", {"centered": True}),
    ("adadelta", {}),
    ("adamax", {}),
    ("lamb", {"lower_bound": 5.0, "upper_bound": 6.0, "bias_correction": False}),
    ("lamb", {"clip_gradient": 0.02, "lower_bound": 0}),
    ("lars", {"eta": 0.5, "eps": 0.1, "clip_gradient": 0.02}),
    ("lars", {"eta": 0.5, "momentum": 0.9, "momentum_correction": False}),
    ("lars", {"eta": 0.5, "param_idx2name": {0: "a_weight", 1: "b_weight", 2: "b_bias"}}),
]
CASES = [*OPTIMIZERS.items(), *VARIANTS]
STEPS = range(4)


def scheduled(settings):
    schedule = mx.lr_scheduler.FactorScheduler(1, 0.7, base_lr=0.1)
    common = {"learning_rate": 0.1, "wd": 0.01, "lr_scheduler": schedule, "multi_precision": True}
    return common | settings


@functools.cache
def dense_training(case):
    name, settings = CASES[case]
    trunk, last = linear_trunk(mx.cpu()), mx.gluon.nn.Dense(CLASSES, in_units=WIDTH)
    last.initialize()
    last.weight.set_data(mx.nd.array(start(CLASSES, WIDTH)))
    last.bias.set_data(mx.nd.array(start(CLASSES)))
    last.weight.lr_mult, last.bias.wd_mult = 0.5, 3
    parameters = [trunk.weight, last.weight, last.bias]
    trainer = mx.gluon.Trainer(parameters, name, scheduled(settings))
    for x, y in map(batch, STEPS):
        with mx.autograd.record():
            loss = mx.gluon.loss.SoftmaxCELoss()(last(trunk(mx.nd.array(x))), mx.nd.array(y))
        loss.backward()
        trainer.step(BATCH)
    return [p.data().asnumpy() for p in parameters]


def sharded_model(devices, name, settings, **options):
    model = Model(devices, name, scheduled(settings), use_bias=True, **options)
    model.head.collect_params(".*weight").setattr("lr_mult", 0.5)
    model.head.collect_params(".*bias").setattr("wd_mult", 3)
    return model


def assert_same_changes(model, expected):
    *trunks, weight, bias = *model.trunk_values(), model.head.get_weight(), model.head.get_bias()
    assert all(np.array_equal(copy, trunks[0]) for copy in trunks)
    for ours, theirs in zip((trunks[0], weight, bias), expected):
        assert_close(ours - start(*ours.shape), theirs - start(*ours.shape))


@pytest.mark.parametrize("case", range(len(CASES)), ids=[name for name, _ in CASES])
def test_equals_the_dense_model_under_gluons_trainer(case):
    for devices in (1, 5):
        assert_same_changes(sharded_model(devices, *CASES[case]).train(STEPS), dense_training(case))


@pytest.mark.parametrize("name", ["lamb", "lars"])
def test_norms_cover_the_pieces_of_a_shard_and_wait_for_nothing(name, monkeypatch):
    monkeypatch.setattr("mpsoftmax.gluon.store.ARRAY_LIMIT", 8 * WIDTH)
    model = sharded_model(2, name, OPTIMIZERS[name]).train(STEPS[:-1])
    assert len(model.head.collect_params(".*weight").keys()) == 6
    model.backward(*batch(STEPS[-1]))
    with monkeypatch.context() as patch:
        patch.delattr(mx.nd.NDArray, "asnumpy")
        model.trainer.step(BATCH)
    assert_same_changes(model, dense_training(list(OPTIMIZERS).index(name)))


def test_lars_corrects_the_momentum_of_every_array_on_every_device():
    def six_arrays(ctx):
        parameters = [mx.gluon.Parameter(f"p{i}_weight", shape=(FEATURES,)) for i in range(6)]
        for parameter in parameters:
            parameter.initialize(mx.init.One(), ctx)
        return parameters

    def train(trainer, parameters):
        for _ in STEPS:
            with mx.autograd.record():
                copies = [array for p in parameters for array in p.list_data()]
                losses = [array * array for array in copies]
            mx.autograd.backward(losses)
            trainer.step(len(parameters[0].list_ctx()))
        return [array.asnumpy() - 1 for array in copies]

    alone, ours = six_arrays(mx.cpu())[:1], six_arrays([mx.cpu(0), mx.cpu(1)])
    (expected,) = train(mx.gluon.Trainer(alone, "lars", scheduled(OPTIMIZERS["lars"])), alone)
    for change in train(ShardedTrainer(ours, "lars", scheduled(OPTIMIZERS["lars"])), ours):
        assert_close(change, expected)


def test_a_device_without_rows_takes_the_others_step():
    model = sharded_model(3, *CASES[0])
    with mx.np_shape(True):
        for step, sizes in zip(STEPS, ([0, 30, 2], [9, 20, 3], [32, 0, 0], [1, 0, 31])):
            model.backward(*batch(step), sizes)
            model.trainer.step(BATCH)
    assert_same_changes(model, dense_training(0))


class OwnLamb(mx.optimizer.LAMB):
    pass


@pytest.mark.parametrize(
    ("optimizer", "options", "message"),
    [
        ("nadam", {}, "Nadam would give other weights"),
        ("lbsgd", {}, "LBSGD would give other weights"),
        (OwnLamb(), {}, "OwnLamb is a subclass"),
        ("lamb", {"sample_rate": 0.5}, "LAMB needs .* sample_rate=0.5"),
        ("lars", {"sample_rate": 0.5}, "LARS needs .* sample_rate=0.5"),
        ("lamb", {"engine": "triton"}, "no lamb optimizer"),
    ],
)
def test_what_cannot_be_exact_is_refused(optimizer, options, message):
    with pytest.raises(ValueError, match=message):
        Model(2, optimizer, **options)


def sgd(w, g, m, _, t):
    m = 0.9 * m - 0.1 * (g + 0.01 * w)
    return w + m, m, _


def adam(w, g, m, v, t):
    g = g + 0.01 * w
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
    return w - 0.1 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-8), m, v


def adagrad(w, g, _, v, t):
    v = v + g**2
    return w - 0.1 * (g / np.sqrt(v + 1e-7) + 0.01 * w), _, v


def ftrl(w, g, z, n, t):
    z, n = z + g - (np.sqrt(n + g**2) - np.sqrt(n)) * w / 0.1, n + g**2
    return (np.sign(z) * 0.001 - z) / ((1 + np.sqrt(n)) / 0.1 + 0.01) * (abs(z) > 0.001), z, n


@pytest.mark.parametrize("rule", [sgd, adam, adagrad, ftrl])
def test_sampling_updates_the_sampled_rows_alone(rule):
    settings = {"learning_rate": 0.1, "wd": 0.01} | OPTIMIZERS[rule.__name__]
    model = Model(3, rule.__name__, settings, sample_rate=0.4)
    arrays = np.zeros((3, CLASSES, WIDTH))
    arrays[0] = start(CLASSES, WIDTH)
    for step in range(6):
        (x, y), before = (part[:6] for part in batch(step)), model.head.get_weight()
        embeddings = x.astype("float64") @ model.trunk_values()[0].T
        model.backward(x, y)
        model.trainer.step(6)
        after = model.head.get_weight()
        rows = np.flatnonzero((after != before).any(axis=1))
        assert set(y) <= set(rows) and 13 <= len(rows) <= 15
        # A drawn class stands for its share of those in its shard that no label names.
        free, shard = ~np.isin(np.arange(CLASSES), y), np.repeat(range(3), [13, 12, 12])
        pool, drawn = np.bincount(shard, free), np.bincount(shard[rows], free[rows], 3)
        counts = np.where(free, (pool / drawn.clip(1))[shard], 1)[rows]
        exponentials = np.exp(embeddings @ arrays[0, rows].T) * counts
        slopes = exponentials / exponentials.sum(axis=1, keepdims=True) - (y[:, None] == rows)
        w, first, second = arrays[:, rows]
        arrays[:, rows] = rule(w, slopes.T @ embeddings / 6, first, second, step + 1)
        assert_close(after - before, arrays[0] - before)


def move(model, successor, folder):
    model.head.save(folder)
    model.trainer.save_states(folder)
    successor.trunk.weight.set_data(model.trunk.weight.data(mx.cpu()))
    successor.head.load(folder)
    successor.trainer.load_states(folder)
    return successor


@pytest.mark.parametrize("case", range(len(OPTIMIZERS)), ids=list(OPTIMIZERS))
def test_states_move_from_8_to_3_to_1_to_16_devices(case, tmp_path):
    model = sharded_model(8, *CASES[case]).train([0])
    for step, devices in enumerate((3, 1, 16), 1):
        model = move(model, sharded_model(devices, *CASES[case]), tmp_path).train([step])
    assert_same_changes(model, dense_training(case))


def test_sgd_states_move_between_the_engines(tmp_path):
    model = sharded_model(3, *CASES[0]).train([0, 1])
    for step, devices, engine in ((2, 2, "triton"), (3, 4, "native")):
        model = move(model, sharded_model(devices, *CASES[0], engine=engine), tmp_path)
        model.train([step])
    assert_same_changes(model, dense_training(0))


@pytest.mark.parametrize("case", [2, 9], ids=["adam", "lars"])
@pytest.mark.parametrize("saved_after", [0, 1])
def test_a_trainer_can_go_back_to_an_earlier_state(case, saved_after, tmp_path):
    model = sharded_model(2, *CASES[case]).train(range(saved_after))
    trunk = model.trunk.weight.data(mx.cpu()).copy()
    move(model, model, tmp_path).train([5, 6, 7])
    model.trunk.weight.set_data(trunk)
    model.head.load(tmp_path)
    model.trainer.load_states(tmp_path)
    assert_same_changes(model.train(STEPS[saved_after:]), dense_training(case))


@pytest.mark.parametrize("frozen", ["trunk", "head"])
@pytest.mark.parametrize("trained_first", [False, True])
@pytest.mark.parametrize("loader_has_trained", [False, True])
def test_a_frozen_layers_state_is_saved(frozen, trained_first, loader_has_trained, tmp_path):
    first = Model(2, "adam").train(range(trained_first))
    getattr(first, frozen).collect_params().setattr("grad_req", "null")
    first.train([1]).trainer.save_states(tmp_path / "states")
    first.trunk.save_parameters(str(tmp_path / "trunk"))
    loaded = Model(3, "adam").train(range(loader_has_trained))
    loaded.trunk.load_parameters(str(tmp_path / "trunk"), loaded.ctx)
    loaded.head.set_weight(first.head.get_weight())
    if trained_first:
        getattr(loaded, frozen).collect_params().setattr("grad_req", "null")
    loaded.trainer.load_states(tmp_path / "states")
    for model in (first, loaded):
        getattr(model, frozen).collect_params().setattr("grad_req", "write")
        model.train([2, 3])
    for name, origin in (("head", start(CLASSES, WIDTH)), ("trunk", start(WIDTH, FEATURES))):
        ours, theirs = (
            m.head.get_weight() if name == "head" else m.trunk_values()[0] for m in (loaded, first)
        )
        assert_close(ours - origin, theirs - origin, 1e-3)


def test_a_second_trainer_for_the_heads_bias_is_refused():
    model = Model(2, use_bias=True)
    parts = map(model.head.collect_params, (".*bias", ".*weight"))
    first, second = (ShardedTrainer(part, "sgd") for part in parts)
    model.backward(*batch(0))
    first.step(BATCH)
    with pytest.raises(ValueError, match="weight and bias to one trainer"):
        second.step(BATCH, ignore_stale_grad=True)


def test_states_stream(tmp_path, monkeypatch):
    monkeypatch.setattr("mpsoftmax.core.checkpoint.FILE_BYTES", 2**18)
    head = ShardedSoftmaxHead(2**15, 64)
    head.initialize()
    trainer = ShardedTrainer(head, "sgd", {"momentum": 0.9})
    tracemalloc.start()
    try:
        trainer.save_states(tmp_path)
        trainer.load_states(tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) > 2**23
    assert 2**18 < peak < 2**21
