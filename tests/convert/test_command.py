from pathlib import Path

import numpy as np
import pytest
import torch

from mpsoftmax import ShardedSoftmaxHead, cli
from mpsoftmax.gluon.compat import mx
from mpsoftmax.run.class_names import ClassNames
from mpsoftmax.torch import ShardedSoftmaxHead as TorchHead
from tests.crashes import contents, snapshots

WEIGHT = np.random.default_rng(0).standard_normal((47, 6), np.float32)
BIAS = np.random.default_rng(1).standard_normal(47, np.float32)


@pytest.fixture(autouse=True)
def small_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mpsoftmax.core.checkpoint.FILE_BYTES", 3 * 6 * 4)
    Path("in").mkdir()


def convert(arguments):
    assert cli.main(["convert", *arguments.split()]) == 0


@pytest.fixture
def refusal(capsys):
    def refusal(arguments):
        assert cli.main(["convert", *arguments.split(), "out"]) == 1
        assert not Path("out").exists()
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return refusal


def loaded(bias=False):
    head = TorchHead(*WEIGHT.shape, bias=bias)
    head.load("out")
    return head


def save_rank(rank, rows, step=9):
    state = {"global_step": step, "state_dict_softmax_fc": {"weight": torch.tensor(rows)}}
    torch.save(state, f"in/checkpoint_gpu_{rank}.pt")


def arcface_torch(ranks):
    for rank, rows in enumerate(np.array_split(WEIGHT, ranks)):
        save_rank(rank, rows)


def padded(ranks):
    spare = np.full((-len(WEIGHT) % ranks, 6), np.nan, np.float32)
    return [mx.nd.array(rows) for rows in np.split(np.concatenate([WEIGHT, spare]), ranks)]


@pytest.mark.parametrize(("ranks", "source"), [(1, "in"), (12, "in/checkpoint_gpu_0.pt")])
def test_arcface_torch(ranks, source):
    arcface_torch(ranks)
    convert(f"{source} out")
    assert np.array_equal(loaded().get_weight(), WEIGHT)


def test_arcface_torch_files_that_do_not_belong_together(refusal):
    arcface_torch(4)
    assert "holds 47 classes, not 59" in refusal("in --classes 59")
    save_rank(4, WEIGHT[:11], step=3)
    assert "checkpoint_gpu_4.pt is from step 3" in refusal("in")
    save_rank(4, WEIGHT[:5])
    assert "5 ranks of one run" in refusal("in")
    Path("in/checkpoint_gpu_1.pt").unlink()
    assert "rank 1's part is missing" in refusal("in")


def test_a_pickle_is_not_run_and_a_short_file_is_named(refusal):
    class Marker:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    file = Path("in/checkpoint_gpu_0.pt")
    torch.save({"state_dict_softmax_fc": Marker()}, file)
    assert "could run code" in refusal("in")
    assert not Path("ran").exists()
    arcface_torch(1)
    file.write_bytes(file.read_bytes()[:-40])
    assert f"{file} is damaged" in refusal("in")


@pytest.mark.parametrize("ranks", [4, 11])
def test_mxnet_partial_fc(ranks, refusal):
    for rank, rows in enumerate(padded(ranks)):
        mx.nd.save(f"in/{rank}_centers.param", rows)
        mx.nd.save(f"in/{rank}_centers_mom.param", rows * 0)
    assert "give --classes" in refusal("in")
    assert "not 40" in refusal("in --classes 40")
    assert "class 47 is not finite" in refusal("in --classes 48")
    convert("in out --classes 47")
    assert np.array_equal(loaded().get_weight(), WEIGHT)


def test_mxnet_checkpoints(refusal):
    whole = {"fc7_weight": mx.nd.array(WEIGHT), "fc7_bias": mx.nd.array(BIAS)}
    parts = {f"fc7_{rank}_weight": rows for rank, rows in enumerate(padded(4))}
    for epoch, arrays in enumerate([{"fc1_gamma": mx.nd.ones(6)}, whole, parts]):
        mx.model.save_checkpoint("in/model", epoch, None, arrays, {})
    assert "without its class weights" in refusal("in/model-0000.params")
    Path("in/short.params").write_bytes(Path("in/model-0001.params").read_bytes()[:500])
    assert "short.params is damaged" in refusal("in/short.params")
    convert("in/model-0001.params out")
    assert np.array_equal(loaded(bias=True).get_bias(), BIAS)
    convert("in/model-0002.params out --classes 47 --overwrite")
    assert np.array_equal(loaded().get_weight(), WEIGHT)


def test_a_head_goes_to_a_dense_matrix_and_back(capsys):
    head = ShardedSoftmaxHead(*WEIGHT.shape, ctx=[mx.cpu(i) for i in range(3)], use_bias=True)
    head.initialize()
    head.set_weight(WEIGHT)
    head.set_bias(BIAS)
    head.save("run/last/head")
    convert("run w.npy")
    assert np.array_equal(np.load("w.npy"), WEIGHT) and np.array_equal(np.load("w.bias.npy"), BIAS)
    convert("w.npy out")
    assert np.array_equal(loaded(bias=True).get_weight(), WEIGHT)

    assert cli.main(["convert", "run", "w.npy"]) == 1
    assert "pass --overwrite" in capsys.readouterr().err
    piece = max(Path("run/last/head").glob("*.safetensors"))
    piece.write_bytes(piece.read_bytes()[:-1])
    assert cli.main(["convert", "run", "w.npy", "--overwrite"]) == 1
    assert piece.name in capsys.readouterr().err
    assert np.array_equal(np.load("w.npy"), WEIGHT)


def test_what_is_no_matrix_is_refused(refusal):
    assert "does not exist" in refusal("nowhere")
    assert "is not a saved head" in refusal("in")
    np.save("vector.npy", BIAS)
    assert "float32 (47,)" in refusal("vector.npy")
    np.save("objects.npy", np.array([[{}]]))
    assert "not an array of numbers" in refusal("objects.npy")


@pytest.mark.parametrize(
    ("name", "wrap", "zipped"),
    [
        ("rank_{}_softmax_weight.pt", lambda rows: rows, True),
        ("rank:{}_softmax_weight.pt", lambda rows: rows, False),
        ("softmax_fc_gpu_{}.pt", lambda rows: {"weight": rows}, True),
    ],
)
def test_arcface_torchs_earlier_files(name, wrap, zipped, refusal):
    for rank, rows in enumerate(np.array_split(WEIGHT, 11)):
        file = f"in/{name.format(rank)}"
        torch.save(wrap(torch.tensor(rows)), file, _use_new_zipfile_serialization=zipped)
        torch.save(torch.ones(rows.shape), f"in/rank_{rank}_softmax_weight_mom.pt")
    assert "holds momentum" in refusal("in/rank_0_softmax_weight_mom.pt")
    convert("in out")
    assert np.array_equal(loaded().get_weight(), WEIGHT)


def test_the_head_in_a_scripts_checkpoint(refusal):
    state = {"backbone.fc.weight": torch.ones(6, 9)}
    torch.save({"state_dict": state}, "in/last.ckpt")
    assert "no head's `weight`" in refusal("in/last.ckpt")
    state |= {"module.head.weight": torch.tensor(WEIGHT), "module.head.bias": torch.tensor(BIAS)}
    torch.save({"state_dict": state | {"arcface.weight": torch.ones(5, 6)}}, "in/last.ckpt")
    assert "several heads" in refusal("in/last.ckpt")
    torch.save({"state_dict": state, "best": np.float32(0.5)}, "in/last.ckpt")
    convert("in/last.ckpt out")
    head = loaded(bias=True)
    assert np.array_equal(head.get_weight(), WEIGHT) and np.array_equal(head.get_bias(), BIAS)


def saved(content, name="in/a.pt"):
    torch.save({key: torch.tensor(array) for key, array in content.items()}, name)
    return name


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ({"kernel": WEIGHT.T}, ""),
        ({"model.fc.weight": np.ones((6, 9)), "head.kernel": WEIGHT.T}, ""),
        ({"head.weight": WEIGHT.T}, "--classes 47"),
        ({"head.weight": WEIGHT.T, "head.bias": BIAS}, ""),
        ({"kernel": WEIGHT}, "--classes 47"),
        ({"fc.weight": np.ones((6, 9)), "projection.weight": WEIGHT}, "--classes 47"),
        ({"head.weight": np.ones((5, 6)), "centres": WEIGHT}, "--weight centres"),
    ],
)
def test_the_classes_are_found_along_either_side(content, options):
    convert(f"{saved(content)} w.npy {options}")
    assert np.array_equal(np.load("w.npy"), WEIGHT)


@pytest.mark.parametrize("shape", [(512, 100), (128, 1000), (256, 512), (4, 11)])
def test_a_shape_that_reads_both_ways_needs_the_count(shape, refusal):
    matrix = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    np.save("a.npy", matrix)
    assert "give --classes" in refusal("a.npy")
    assert "give --classes" in refusal(saved({"head.weight": matrix}))
    assert f"holds {shape[0]} classes, not 7" in refusal("a.npy --classes 7")
    for classes, expected in zip(shape, (matrix, matrix.T)):
        convert(f"a.npy w.npy --classes {classes} --overwrite")
        assert np.array_equal(np.load("w.npy"), expected)


@pytest.mark.parametrize(("shape", "result"), [((5, 16), (5, 16)), ((4, 9001), (9001, 4))])
def test_a_shape_that_reads_one_way_needs_no_count(shape, result):
    convert(f"{saved({'weight': np.ones(shape)})} w.npy")
    assert np.load("w.npy").shape == result


def test_our_own_state_dict_has_a_row_for_each_class():
    torch.save(TorchHead(4, 11).state_dict(), "in/a.pt")
    convert("in/a.pt w.npy")
    assert np.load("w.npy").shape == (4, 11)


def test_a_gluon_exports_classifier_is_found_by_count_or_name(refusal):
    arrays = {"dense0_weight": np.ones((6, 9)), "net0_output_weight": WEIGHT}
    mx.nd.save("in/a.params", {f"arg:{name}": mx.nd.array(x) for name, x in arrays.items()})
    assert "net0_output_weight (47, 6)" in refusal("in/a.params")
    assert "has no array 'fc7'" in refusal("in/a.params --weight fc7")
    assert "--weight goes with" in refusal("in --weight fc7")
    for option in ("--classes 47", "--weight net0_output_weight"):
        convert(f"in/a.params out --overwrite {option}")
        assert np.array_equal(loaded().get_weight(), WEIGHT)


@pytest.mark.parametrize("depth", [65, 5000])
def test_deep_nesting_is_refused(depth, refusal):
    Path("in/head.json").write_text("[" * depth + "]" * depth)
    assert "head.json is damaged: its nesting is deeper than the limit of 64" in refusal("in")
    np.save("a.npy", WEIGHT)
    Path("in/head.json").rename("a.labels.json")
    assert "limit of 64" in refusal("a.npy")


def test_a_deeply_nested_checkpoint_is_refused(refusal):
    content = {"weight": torch.ones(3, 2)}
    for _ in range(64):
        content = {"a": content}
    torch.save(content, "in/a.pt")
    assert "limit of 64" in refusal("in/a.pt")


def named(name, weight, bias=None):
    np.save(f"{name}.npy", weight)
    names = [f"{name}{row}" for row in range(len(weight))]
    ClassNames(names).save(Path(f"{name}.labels.json"))
    if bias is not None:
        np.save(f"{name}.bias.npy", bias)
    return weight, names, bias


@pytest.mark.parametrize("name", ["head", "w.npy"])
def test_no_kill_leaves_weights_beside_other_names(name):
    sources = [named("old", WEIGHT[:4], BIAS[:4]), named("new", WEIGHT[4:8])]
    convert(f"old.npy in/{name}")
    with snapshots("in") as killed:
        convert(f"new.npy in/{name} --overwrite")
    found = []
    for folder in killed:
        if cli.main(["convert", f"{folder}/{name}", "back.npy", "--overwrite"]) == 0:
            names = ClassNames.read(Path("back.labels.json")).classes
            bias = np.load("back.bias.npy") if Path("back.bias.npy").exists() else None
            found.append(names[0] == "new0")
            np.testing.assert_equal((np.load("back.npy"), names, bias), sources[found[-1]])
        convert(f"new.npy {folder}/{name} --overwrite")
        assert len(contents(folder)) == len(contents("in"))
    assert not found[0] and found[-1]


def test_a_failure_changes_nothing():
    named("old", WEIGHT)
    convert("old.npy out")
    before = contents("out")
    named("new", np.concatenate([WEIGHT, np.full((1, 6), np.nan, np.float32)]))
    assert cli.main(["convert", "new.npy", "out", "--overwrite"]) == 1
    assert contents("out") == before


def test_the_source_is_never_replaced(capsys):
    named("w", WEIGHT)
    convert("w.npy run/last/head")
    before = contents(".")
    for arguments in ("w.npy in/../w.npy", "run run/last/head"):
        assert cli.main(["convert", *arguments.split(), "--overwrite"]) == 1
        assert "is this command's input" in capsys.readouterr().err
    assert contents(".") == before
