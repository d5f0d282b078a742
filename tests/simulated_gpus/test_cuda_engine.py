"""The CUDA engine's host code, with its kernels compiled by the real NVRTC."""

import gc
import locale
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import pytest

from mpsoftmax import ArcFace, ShardedTrainer
from mpsoftmax.engines.cuda.launch import Constants, source
from mpsoftmax.gluon.ndarray_ops import NDArrayOps
from tests.pages import python_blocks
from tests.simulated_gpus.harness import SM, count_operators, gpus, mx
from tests.simulated_gpus.test_head import make_batch, make_head, step

KERNELS = sorted(
    file.name.removesuffix(".cu")
    for file in (files("mpsoftmax.engines.cuda") / "kernels").iterdir()
    if file.name.endswith(".cu")
)


@pytest.mark.parametrize(
    ("architecture", "more"),
    [(70, {}), (80, {"centers": 2, "several_labels": True, "drawn": True})],
)
@pytest.mark.parametrize("name", KERNELS)
def test_compiles_for_volta_and_ampere_with_no_header_and_no_atomics(name, architecture, more):
    text = source(name, Constants("float16", 512, unit_rows=True, unit_embeddings=True, **more))
    assert "#include" not in text and "atomic" not in text
    options = ["--std=c++14", f"--gpu-architecture=compute_{architecture}"]
    assert in_a_new_thread(mx.rtc.CudaModule, text, options).handle


def in_a_new_thread(function, *arguments):
    """NVRTC changes the locale of the thread that calls it."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def test_compiling_keeps_the_callers_encoding():
    def compile_a_kernel():
        NDArrayOps.compile_kernel('extern "C" __global__ void k(int n) {}', "k", "int n")
        return locale.nl_langinfo(locale.CODESET)

    assert in_a_new_thread(compile_a_kernel) == "UTF-8"


@pytest.mark.parametrize(
    ("options", "embeddings", "expected"),
    [
        ({}, "float16", "float16"),
        ({"compute_dtype": "float16"}, "float32", "float16"),
        ({}, "float32", "tf32" if SM >= 80 else "float32"),
    ],
)
def test_auto_chooses_it_and_its_products_have_the_asked_type(options, embeddings, expected, calls):
    head = make_head(gpus(2), 501, margin=ArcFace(), **options)
    step(head, ShardedTrainer(head, "sgd"), *make_batch(gpus(2), 501, dtype=embeddings))
    assert head.engine == "cuda"
    assert {call.type for call in calls.of("product")} == {expected}


def plain_step(ctx, shard, rows, optimizer="sgd", **options):
    head = make_head(ctx, shard, margin=ArcFace(), compute_dtype="float16", **options)
    trainer, (xs, ys) = ShardedTrainer(head, optimizer), make_batch(ctx, shard, rows)
    for x in xs:
        x.attach_grad()

    def run():
        with mx.autograd.record():
            losses = head(xs, ys)
        mx.autograd.backward(losses)
        trainer.step(1)
        mx.nd.waitall()

    run()
    return run


@pytest.mark.parametrize(
    ("options", "products"), [({}, 3), ({"sample_rate": 0.1}, 3), ({"gradient_samples": 16}, 1)]
)
def test_a_step_over_93_431_classes_runs_at_most_50_operators_per_gpu(options, products, tmp_path):
    counts = count_operators(plain_step(gpus(8), 93_431 // 8, 128, **options), tmp_path)
    assert counts["dot"] == products * 8 and counts["sgd_update"] == 8
    assert counts.total() <= 50 * 8


@pytest.mark.parametrize("options", [{"sample_rate": 0.5}, {"gradient_samples": 4}], ids=str)
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_sample_or_draws_never_reach_the_host(optimizer, options, monkeypatch):
    run, sizes = plain_step(gpus(1), 5000, 4, optimizer, **options), []
    download = mx.nd.NDArray.asnumpy
    monkeypatch.setattr(mx.nd.NDArray, "asnumpy", lambda a: sizes.append(a.size) or download(a))
    run()
    assert sizes == [4], "only the labels"


def test_the_gradient_takes_memory_only_once_it_is_read():
    head, classes = make_head(gpus(1), 2**16, margin=ArcFace()), 2**16
    trainer, batch = ShardedTrainer(head, "sgd"), make_batch(gpus(1), classes)
    (weight,) = head.collect_params().values()

    def free_bytes_after_a_step():
        step(head, trainer, *batch)
        gc.collect()  # Or an earlier test's arrays may be freed between the two readings.
        mx.nd.waitall()
        return mx.context.gpu_memory_info(0)[0]

    fused = free_bytes_after_a_step()
    with pytest.raises(RuntimeError, match="without storing it"):
        weight.grad().asnumpy()
    assert fused - free_bytes_after_a_step() >= 4 * classes * head.in_units


def test_amp_leaves_its_float16_products_alone(calls):
    # In a process of its own, since `amp.init` cannot be undone.
    program = """if True:
        from tests.simulated_gpus.test_cuda_engine import gpus, plain_step
        from mxnet.contrib import amp
        amp.init()
        plain_step(gpus(1), 500, 4, label_smoothing=0.1)"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert {call.type for call in calls.of("product")} == {"float16"}


def test_the_pages_first_example(capsys):
    exec(python_blocks("gluon.md", "Engines")[0], {})
    assert capsys.readouterr().out == "cuda\n"
