import numpy as np
import pytest

from mpsoftmax import AdaFace
from mpsoftmax.torch import ShardedSoftmaxHead as TorchHead
from tests.gluon.harness import ENGINES, ShardedSoftmaxHead, backward, cpus, make_head, mx
from tests.reference import make_problem

PROBLEM = make_problem(9, 43, 16, bias=True)


class Model(mx.gluon.Block):
    def __init__(self, ctx, **options):
        super().__init__()
        with self.name_scope():
            self.trunk = mx.gluon.nn.Dense(16, in_units=4)
            self.head = ShardedSoftmaxHead(43, 16, ctx, **options)


def homes(head):
    return [p.data().context for p in head.collect_params(".*weight").values()]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_parents_parameters_load_on_another_shard_count(engine, tmp_path):
    file, saved = str(tmp_path / "model.params"), Model(cpus(8), use_bias=True, engine=engine)
    saved.initialize(ctx=cpus(8))
    saved.head.set_bias(PROBLEM.bias)
    saved.save_parameters(file)
    assert sorted(mx.nd.load(file)) == ["head.bias", "head.weight", "trunk.bias", "trunk.weight"]
    loaded = Model(cpus(3), use_bias=True, engine=engine)
    loaded.load_parameters(file, ctx=cpus(3))
    loaded.collect_params().reset_ctx(mx.cpu(5))
    loaded.cast("float16")
    assert (homes(saved.head), homes(loaded.head)) == (cpus(8), cpus(3))
    np.testing.assert_array_equal(loaded.head.get_weight(), saved.head.get_weight())
    np.testing.assert_array_equal(loaded.head.get_bias(), PROBLEM.bias)


def test_the_heads_own_parameters_load_or_are_refused_whole(tmp_path):
    file = str(tmp_path / "head.params")
    make_head(PROBLEM, cpus(2)).save_parameters(file)
    head, other = ShardedSoftmaxHead(43, 16, cpus(5)), ShardedSoftmaxHead(44, 16, cpus(5))
    head.load_parameters(file)
    np.testing.assert_array_equal(head.get_weight(), PROBLEM.weight)
    with pytest.raises(ValueError, match=r"\(44, 16\), not \(43, 16\)"):
        other.load_parameters(file)


@pytest.mark.parametrize("engine", ENGINES)
def test_checkpoints_go_to_pytorch_and_back(engine, tmp_path):
    first = make_head(PROBLEM, cpus(8), margin=AdaFace(), sample_rate=0.5, engine=engine)
    backward(first, PROBLEM, cpus(8))
    first.save(tmp_path)
    between = TorchHead(43, 16, margin=AdaFace())
    between.load(tmp_path)
    np.testing.assert_array_equal(between.weight.detach(), PROBLEM.weight)
    between.save(tmp_path)
    last = ShardedSoftmaxHead(43, 16, cpus(8), margin=AdaFace(), sample_rate=0.5, engine=engine)
    last.load(tmp_path)
    np.testing.assert_equal(*(backward(head, PROBLEM, cpus(8)) for head in (first, last)))


def test_a_smaller_head_fills_the_first_classes_only_when_asked(tmp_path):
    make_head(PROBLEM, cpus(2)).save(tmp_path)
    head = ShardedSoftmaxHead(100, 16, cpus(3))
    head.initialize()
    before = head.get_weight()
    with pytest.raises(ValueError, match="allow_fewer_classes"):
        head.load(tmp_path)
    head.load(tmp_path, allow_fewer_classes=True)
    np.testing.assert_array_equal(head.get_weight(), np.vstack([PROBLEM.weight, before[43:]]))


def test_a_damaged_checkpoint_changes_no_weight(tmp_path):
    make_head(PROBLEM, cpus(4)).save(tmp_path)
    last = max(tmp_path.glob("*.safetensors"))
    last.write_bytes(last.read_bytes()[:-1])
    head = ShardedSoftmaxHead(43, 16, cpus(2))
    head.initialize()
    before = head.get_weight()
    with pytest.raises(ValueError, match=f"{last.name} is damaged"):
        head.load(tmp_path)
    np.testing.assert_array_equal(head.get_weight(), before)


@pytest.mark.parametrize(
    ("init", "std"),
    [((), 0.01), ((mx.init.Xavier(),), (2 / 3100) ** 0.5)],
    ids=["default", "xavier"],
)
def test_initial_weights_are_the_same_at_any_shard_count(init, std):
    weights = []
    for shards in (1, 7):
        mx.random.seed(4)
        head = ShardedSoftmaxHead(3000, 100, cpus(shards))
        head.initialize(*init)
        weights.append(head.get_weight())
    np.testing.assert_array_equal(*weights)
    assert weights[0].std() == pytest.approx(std, rel=0.01)


def test_a_seed_gives_pytorchs_weights():
    head = ShardedSoftmaxHead(3000, 100, cpus(3), seed=7)
    head.initialize()
    np.testing.assert_array_equal(head.get_weight(), TorchHead(3000, 100, seed=7).get_weight())
