import numpy as np
import pytest

from tests.gluon.harness import ENGINES, ShardedTrainer, backward, cpus, make_head, mx, split
from tests.reference import SETTINGS, assert_close, dense, make_problem

nn, PROBLEM = mx.gluon.nn, make_problem(19, 43, 16, bias=True)


def make_trunk(ctx, batch_norm=False):
    trunk = nn.HybridSequential()
    trunk.add(nn.Dense(16, "tanh", in_units=16), *[nn.BatchNorm()] * batch_norm)
    trunk.initialize(ctx=ctx)
    trunk[0].weight.set_data(mx.nd.array(np.random.default_rng(0).normal(0, 0.2, (16, 16))))
    trunk.hybridize()
    return trunk


def backward_through(trunk, loss_of, ctx, seed):
    x, y = make_problem(19, 43, 16, seed)[:2]
    with mx.autograd.record():
        losses = loss_of([trunk(part) for part in split(x, ctx)], split(y, ctx))
    mx.autograd.backward(losses)


def sgd():
    schedule = mx.lr_scheduler.FactorScheduler(3, 0.5, base_lr=0.3)
    return "sgd", {"lr_scheduler": schedule, "momentum": 0.9, "wd": 0.01, "clip_gradient": 0.2}


@pytest.mark.parametrize(
    ("engine", "devices", "max_norm"), [("native", 8, None), ("native", 8, 3.0), ("triton", 1, 3.0)]
)
def test_ten_steps_equal_the_dense_model_under_the_stock_trainer(max_norm, engine, devices):
    ctx, one = cpus(devices), [mx.cpu()]
    trunk, head = make_trunk(ctx), make_head(PROBLEM, ctx, bias=True, engine=engine)
    model = nn.HybridSequential()
    model.add(make_trunk(one), nn.Dense(43, in_units=16))
    model[1].initialize()
    model[1].weight.set_data(mx.nd.array(PROBLEM.weight))
    model[1].bias.set_data(mx.nd.array(PROBLEM.bias))
    for block in (head, model[1]):
        block.collect_params(".*weight").setattr("lr_mult", 2.0)
        block.collect_params(".*bias").setattr("wd_mult", 0.0)
    ours = ShardedTrainer([trunk, head.collect_params()], *sgd())
    stock = mx.gluon.Trainer(model.collect_params(), *sgd())
    entropy = mx.gluon.loss.SoftmaxCrossEntropyLoss()
    for step in range(10):
        backward_through(trunk, head, ctx, step)
        backward_through(model, lambda z, y: entropy(z[0], y[0]), one, step)
        if max_norm is None:
            ours.step(19)
        else:
            ours.allreduce_grads()
            gradients = [p.grad() for p in model.collect_params().values()]
            norm = mx.gluon.utils.clip_global_norm(gradients, max_norm)
            assert norm > max_norm
            assert_close(ours.clip_grad_norm(max_norm).asscalar(), norm)
            ours.update(19)
        stock.step(19)
    assert ours.learning_rate == stock.learning_rate < 0.3
    assert_close(
        head.get_weight() - PROBLEM.weight, model[1].weight.data().asnumpy() - PROBLEM.weight
    )
    assert_close(head.get_bias() - PROBLEM.bias, model[1].bias.data().asnumpy() - PROBLEM.bias)
    for copy in trunk[0].bias.list_data():
        assert_close(copy.asnumpy(), model[0][0].bias.data().asnumpy())


def test_running_statistics_stay_local_and_the_trunk_exports_alone(tmp_path):
    ctx = cpus(3)
    trunk, head = make_trunk(ctx, batch_norm=True), make_head(PROBLEM, ctx, **SETTINGS["arcface"])
    trainer = ShardedTrainer([trunk, head], "sgd", {"learning_rate": 0.1})
    for step in range(2):
        backward_through(trunk, head, ctx, step)
        before = [copy.asnumpy() for copy in trunk[1].running_mean.list_data()]
        trainer.step(19)
        np.testing.assert_array_equal(
            [a.asnumpy() for a in trunk[1].running_mean.list_data()], before
        )
        assert len({a.tobytes() for a in before}) == 3
        assert len({a.asnumpy().tobytes() for a in trunk[0].weight.list_data()}) == 1
    trunk.export(str(tmp_path / "trunk"))
    assert len(mx.nd.load(str(tmp_path / "trunk-0000.params"))) == 6


def test_the_triton_engine_refuses_what_it_lacks():
    head = make_head(PROBLEM, cpus(2), engine="triton")
    with pytest.raises(ValueError, match="adam"):
        ShardedTrainer(head, "adam")
    piece = next(iter(head.collect_params().values()))
    with pytest.raises(RuntimeError, match="never stores the gradient"):
        piece.grad()
    piece.data()[:] = 0
    np.testing.assert_array_equal(head.get_weight(), PROBLEM.weight)
    piece.set_data(mx.nd.zeros(piece.shape))
    assert not head.get_weight()[: piece.shape[0]].any()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("rate", [0.4, 0.05], ids=["filled", "outnumbered"])
def test_sampled_sgd_equals_the_dense_model_on_those_rows(rate, engine, samples, short_blocks):
    ctx, options, start = cpus(2), SETTINGS["arcface"], make_problem(9, 60, 16)
    head = make_head(start, ctx, engine=engine, sample_rate=rate, seed=0, **options)
    head.collect_params().setattr("grad_req", "add")
    trainer = ShardedTrainer(head, "sgd", {"learning_rate": 0.01, "momentum": 0.9, "wd": 0.1})
    weight, velocity = start.weight.astype(float), np.zeros((60, 16))
    for step, passes in enumerate([1, 2, 1]):
        before, total = head.get_weight(), 0
        for number in range(passes):
            problem = make_problem(9, 60, 16, seed=3 * step + number)._replace(weight=weight)
            losses, x_gradient = backward(head, problem, ctx)
            expected = dense(problem, rows=np.concatenate(samples[-2:]), **options)
            assert_close(losses, expected.losses)
            assert_close(x_gradient, expected.x)
            total = total + expected.weight
        trainer.step(1)
        head.collect_params().zero_grad()
        rows = np.unique(np.concatenate(samples[-2 * passes :]))
        velocity[rows] = (0.9 * velocity - 0.01 * (total + 0.1 * weight))[rows]
        weight[rows] += velocity[rows]
        assert np.flatnonzero((head.get_weight() != before).any(1)).tolist() == rows.tolist()
    assert_close(head.get_weight() - start.weight, weight - start.weight)
