import json

import numpy as np
import pytest

from mpsoftmax import AdaFace, ArcFace
from tests.gluon.harness import cpus, make_head, mx
from tests.gpu_guard import check_has_gpu_version
from tests.reference import SETTINGS, Outcome, assert_close, dense, make_problem


def run_module(problem, shards, label_type="float32", **options):
    head = make_head(problem, cpus(shards), **options)
    loss = head.symbol(mx.sym.var("data"), mx.sym.var("label"))
    for node in json.loads(loss.tojson())["nodes"]:
        if node["op"] != "null":
            check_has_gpu_version(node["op"])
            assert node["attrs"]["__ctx_group__"] in head.group2ctxs
    module = mx.mod.Module(loss, ["data"], ["label"], group2ctxs=head.group2ctxs)
    labels = mx.io.DataDesc("label", problem.y.shape, label_type)
    module.bind([("data", problem.x.shape)], [labels], inputs_need_grad=True)
    module.set_params({name: p.data() for name, p in head.collect_params().items()}, {})
    batch = mx.io.DataBatch([mx.nd.array(problem.x)], [mx.nd.array(problem.y, dtype=label_type)])
    module.forward(batch, is_train=True)
    module.backward([mx.nd.array(problem.upstream)])
    gradients = module._exec_group.execs[0].grad_dict

    def gradient(role):
        parameters = head.collect_params(f".*_{role}")
        assert all(gradients[n].context == p.list_ctx()[0] for n, p in parameters.items())
        parts = [gradients[name].asnumpy() for name in parameters]
        return np.concatenate(parts) if parts else None

    outputs = (module.get_outputs()[0], module.get_input_grads()[0])
    return Outcome(*(a.asnumpy() for a in outputs), gradient("weight"), gradient("bias"))


@pytest.mark.parametrize("groups", [*range(1, 18), 64])
def test_any_group_count(groups):
    problem, options = make_problem(12, 67, 8, seed=groups), SETTINGS["arcface"]
    assert_close(run_module(problem, groups, **options), dense(problem, **options))


@pytest.mark.parametrize("name", [name for name in SETTINGS if name != "adaface"])
def test_matches_dense(name):
    problem = make_problem(13, 11, 16, **SETTINGS[name])
    assert_close(
        run_module(problem, 9, "int64", **SETTINGS[name]), dense(problem, **SETTINGS[name])
    )


def test_finite_at_the_extremes():
    problem = make_problem(3, 8, 8)
    problem.weight[:] = np.eye(8)
    problem.x[:] = problem.weight[problem.y] * np.array([1, -1, 0])[:, None]
    outcome = run_module(problem, 8, margin=ArcFace(scale=256))
    assert all(np.abs(array).max() < 2e3 for array in outcome[:3])


def test_a_bad_label_gives_a_nan_loss():
    problem = make_problem(5, 10, 8)._replace(y=np.array([10, -1, 2.5, 9, np.nan]))
    assert np.isnan(run_module(problem, 2).losses).tolist() == [True, True, True, False, True]


def test_a_label_type_too_narrow_gives_nan_losses():
    assert np.isnan(run_module(make_problem(4, 2050, 4), 2, "float16").losses).all()
    assert np.isfinite(run_module(make_problem(4, 2048, 4), 2, "float16").losses).all()


@pytest.mark.parametrize("label_type", ["float64", "int32", "int64"])
def test_labels_of_other_types(label_type):
    problem = make_problem(5, 10, 8)
    assert_close(run_module(problem, 2, label_type), dense(problem))


@pytest.mark.parametrize("options", [{"sample_rate": 0.5}, {"margin": AdaFace()}])
def test_refuses_what_needs_state(options):
    head = make_head(make_problem(4, 10, 4), cpus(2), **options)
    with pytest.raises(ValueError, match="Symbol form does not support"):
        head.symbol(mx.sym.var("data"), mx.sym.var("label"))
