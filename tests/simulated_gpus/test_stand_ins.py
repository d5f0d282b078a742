"""The simulation fails what a GPU fails, and shows what the other tests look for."""

import pytest

from tests.simulated_gpus.harness import SM, mx

SOURCE = 'extern "C" __global__ void fill(float *out) { out[threadIdx.x] = 1; }'


def launch(name="fill", architecture=SM, threads=32):
    module = mx.rtc.CudaModule(SOURCE, [f"--gpu-architecture=compute_{architecture}"])
    out = mx.nd.empty(32, mx.gpu(3))
    module.get_kernel(name, "float *out").launch([out], out.context, (2, 1, 1), (threads, 1, 1))
    mx.nd.waitall()


def test_a_kernel_of_our_own_is_compiled_and_launched(calls):
    launch()
    (compiled,) = calls.of("compile")
    assert (compiled.source, compiled.options) == (SOURCE, [f"--gpu-architecture=compute_{SM}"])
    (kernel,) = (call for call in calls.of("kernel") if call.name == "fill")
    assert (kernel.device, kernel.grid, kernel.block) == (3, [2, 1, 1], [32, 1, 1])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"name": "other"}, "Cannot find cuda kernel"),
        ({"architecture": 86}, "for a later card"),
        ({"threads": 2048}, "invalid argument"),
    ],
)
def test_a_kernel_that_a_card_would_refuse(fault, message):
    with pytest.raises(mx.MXNetError, match=message):
        launch(**fault)


def test_more_memory_than_a_card_has():
    with pytest.raises(mx.MXNetError, match="out of memory"):
        for array in [mx.nd.empty(2**30, mx.gpu(0), "float64") for _ in range(11)]:
            array.wait_to_read()


def test_cudnns_dropout_is_logged_with_its_seed(calls):
    with mx.autograd.train_mode():
        mx.nd.Dropout(mx.nd.ones(8, mx.gpu(5)), 0.5)
    (call,) = calls.of("dropout")
    assert (call.device, call.rate) == (5, 0.5) and isinstance(call.seed, int)
