"""The head as a Gluon block."""

from collections import Counter

import numpy as np
import pytest

from mpsoftmax import ArcFace, ShardedEmbedding, ShardedSoftmaxHead, ShardedTrainer
from tests.pages import python_blocks
from tests.simulated_gpus.harness import OPTIONS, SM, gpus, mx

ROWS, WIDTH, SHARD = 4, 16, 500


def make_head(ctx, shard=SHARD, **options):
    head = ShardedSoftmaxHead(shard * len(ctx), WIDTH, ctx, **options)
    head.initialize()
    return head


def make_batch(ctx, shard=SHARD, rows=ROWS, dtype="float32"):
    """Every shard owns as many labels as the others. They are copied in, so they are real."""
    labels = np.linspace(0, shard * len(ctx) - 1, rows * len(ctx)).reshape(len(ctx), rows)
    xs = [mx.nd.ones((rows, WIDTH), c, dtype) for c in ctx]
    return xs, [mx.nd.array(part, c, "int64") for part, c in zip(labels, ctx)]


def step(head, trainer, xs, ys):
    for x in xs:
        x.attach_grad()
    with mx.autograd.record():
        losses = head(xs, ys)
    mx.autograd.backward(losses)
    trainer.allreduce_grads()
    trainer.clip_grad_norm(1.0)
    trainer.update(1)
    return losses


@pytest.mark.parametrize("engine", ["auto", "native"])
@pytest.mark.parametrize(("count", "dtype"), [(1, "float32"), (8, "float16")])
@pytest.mark.parametrize("name", OPTIONS)
def test_a_step_shares_its_products_evenly_and_moves_no_logits(name, count, dtype, engine, calls):
    ctx = gpus(count)
    head, (xs, ys) = make_head(ctx, engine=engine, **OPTIONS[name]), make_batch(ctx, dtype=dtype)
    trainer = ShardedTrainer(head, "sgd", {"momentum": 0.9}, skip_nonfinite=True)
    losses = step(head, trainer, xs, ys)
    assert [(loss.context, loss.dtype) for loss in losses] == [(c, np.float32) for c in ctx]
    products = calls.per_device("product")
    assert set(products) == set(range(count)) and len(set(products.values())) == 1
    # At most a few numbers travel beside each embedding.
    assert all(copy.bytes <= 4 * ROWS * count * (WIDTH + 4) for copy in calls.of("peer_copy"))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_native_engine_multiplies_in_tf32_on_ampere_and_else_in_float32(dtype, calls):
    head = make_head(gpus(2), margin=ArcFace(), engine="native")
    step(head, ShardedTrainer(head, "sgd"), *make_batch(gpus(2), dtype=dtype))
    assert {call.type for call in calls.of("product")} == {"tf32" if SM >= 80 else "float32"}


@pytest.mark.parametrize("options", [{}, {"sample_rate": 0.1}], ids=str)
def test_a_native_step_issues_under_400_operators_per_gpu(options, operators, calls):
    ctx, shard = gpus(8), 93_431 // 8
    head = make_head(ctx, shard, margin=ArcFace(), engine="native", **options)
    trainer = ShardedTrainer(head, "sgd", {"momentum": 0.9}, skip_nonfinite=True)
    batch = make_batch(ctx, shard, rows=128)
    step(head, trainer, *batch)
    operators.clear()
    calls.clear()
    step(head, trainer, *batch)
    issued, launched = Counter(context for _, context in operators), calls.per_device("kernel")
    assert all(0 < issued[c] < 400 and 0 < launched[c.device_id] < 400 for c in ctx)


@pytest.mark.parametrize("k", [1, 10])
def test_predict_on_a_shard_past_the_limit_of_topk(k):
    head = make_head(gpus(1), 93_431, margin=ArcFace())
    classes, scores = head.predict(mx.nd.ones((1024, WIDTH), mx.gpu(0)), k)
    assert classes.asnumpy().shape == scores.asnumpy().shape == (1024, k)


def test_ranking_with_exclusions():
    ctx = gpus(2)
    head, (xs, ys) = make_head(ctx, use_bias=True), make_batch(ctx)
    exclude = [y.reshape((-1, 1)) for y in ys]
    for parts in (head.label_rank(xs, ys, exclude), *head.predict(xs, 2, exclude)):
        assert [len(part.asnumpy()) for part in parts] == [ROWS, ROWS]


@pytest.mark.parametrize("optimizer", ["adam", "adagrad", "lamb", "lars"])
def test_tied_embeddings_with_other_optimizers(optimizer, calls):
    ctx = gpus(8)
    head, (_, tokens) = make_head(ctx, use_bias=True), make_batch(ctx)
    with mx.autograd.record():
        losses = head(ShardedEmbedding(head)(tokens), tokens)
    mx.autograd.backward(losses)
    calls.clear()
    ShardedTrainer(head, optimizer, {"learning_rate": 0.1}).step(1)
    assert set(calls.per_device("kernel")) == set(range(8))


def test_weights_saved_on_eight_gpus_load_on_three(tmp_path):
    head = make_head(gpus(8), 300)
    head.save(tmp_path)
    other = make_head(gpus(3), 800)
    other.load(tmp_path)
    assert head.get_weight().any() and np.array_equal(other.get_weight(), head.get_weight())


def test_the_gluon_recipes(tmp_path, monkeypatch, calls):
    monkeypatch.chdir(tmp_path)
    recipes = python_blocks("gluon.md", "Recipes for existing code")
    exec("\n".join(recipes).replace("mx.cpu(i)", "mx.gpu(i)"), {})
    assert set(calls.per_device("product")) == {0, 1}
