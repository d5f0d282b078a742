"""The Symbol form under MXNet's default environment, in which pointwise operators are fused."""

import pytest

from mpsoftmax import ShardedSoftmaxHead
from tests.simulated_gpus.harness import OPTIONS, gpus, mx

BATCH, WIDTH, SHARD = 12, 16, 500
# The Symbol form refuses the other options, or has no use for them.
NAMES = ["arcface", "plain", "caller-normalised", "cosface", "combined", "bias-smoothed-ignored"]


def bind_a_module(count, options, trunk=lambda data: data):
    head = ShardedSoftmaxHead(SHARD * count, WIDTH, gpus(count), **options)
    loss = mx.sym.MakeLoss(head.symbol(trunk(mx.sym.var("data")), mx.sym.var("label")))
    module = mx.mod.Module(loss, ["data"], ["label"], context=mx.gpu(0), group2ctxs=head.group2ctxs)
    module.bind([("data", (BATCH, WIDTH))], [("label", (BATCH,))], inputs_need_grad=True)
    module.init_params()
    batch = mx.io.DataBatch([mx.nd.ones((BATCH, WIDTH))], [mx.nd.zeros(BATCH)])
    return module, batch


def assert_each_gpu_computes_its_shard(calls, module, batch, count):
    calls.clear()
    module.forward_backward(batch)
    products = [call.device for call in calls.of("product") if SHARD in (call.m, call.n, call.k)]
    assert sorted(products) == sorted(3 * list(range(count)))
    # Embeddings and their gradients travel; logits and weights would be larger.
    assert all(copy.bytes <= 4 * BATCH * WIDTH for copy in calls.of("peer_copy"))
    fused = {call.device for call in calls.of("kernel") if call.name}
    assert fused == set(range(count))


@pytest.mark.parametrize("count", range(1, 9))
@pytest.mark.parametrize("name", ["arcface", "plain", "caller-normalised"])
def test_any_number_of_gpus(name, count, calls):
    assert_each_gpu_computes_its_shard(calls, *bind_a_module(count, OPTIONS[name]), count)


@pytest.mark.parametrize("name", NAMES)
def test_behind_a_trunk_that_ends_in_a_pointwise_operator(name, calls):
    def trunk(data):
        return mx.sym.tanh(mx.sym.FullyConnected(data, num_hidden=WIDTH))

    assert_each_gpu_computes_its_shard(calls, *bind_a_module(8, OPTIONS[name], trunk), 8)


def test_no_class_number_is_rounded_to_float32_in_a_fused_kernel(calls):
    classes = 2**25 + 6
    head = ShardedSoftmaxHead(classes, 1, gpus(2), ignore_index=classes - 3)
    loss = head.symbol(mx.sym.var("data"), mx.sym.var("label"))
    types, shapes = {"data": "float32", "label": "int64"}, {"data": (1, 1), "label": (1,)}
    loss.simple_bind(mx.gpu(0), "null", types, group2ctx=head.group2ctxs, **shapes).forward()
    kernels = [call.source.partition("__global__")[2] for call in calls.of("compile")]
    assert kernels
    for number in (classes // 2, classes - 3, classes - 1):
        assert not any(str(number) in kernel for kernel in kernels)
