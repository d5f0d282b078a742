import numpy as np
import onnx
import pytest

from mpsoftmax.cli import main
from mpsoftmax.face.trunks.store import save_model
from mpsoftmax.face.verification.models import open_model
from mpsoftmax.face.verification.onnx_model import onnxruntime  # With its telemetry off.
from mpsoftmax.gluon.compat import mx
from tests.crashes import contents
from tests.face.trunks import reference
from tests.face.trunks.samples import pixels_for, relative_error, trained_looking


def export(model, output, *options):
    save_model(model, output.parent / "run" / "last")
    return main(["export", str(output.parent / "run"), "--output", str(output), *options])


@pytest.mark.parametrize("file", ["face.onnx", "face-symbol.json"])
@pytest.mark.parametrize("trunk", ["small", "iresnet18", "mobilefacenet"])
def test_an_export_gives_the_trunks_embeddings(tmp_path, trunk, file):
    model = trained_looking(trunk)
    assert export(model, tmp_path / file) == 0
    embed, image_size, _ = open_model(tmp_path / file)
    assert image_size == model.spec.image_size
    for rows in (1, 3):
        pixels = pixels_for(model, rows)
        assert relative_error(embed(pixels), reference.embed(model, pixels)) < 1e-5


@pytest.mark.parametrize("file", ["face.onnx", "face-symbol.json"])
def test_a_model_that_takes_bgr_is_exported_for_rgb(tmp_path, file):
    model = trained_looking()
    assert export(model, tmp_path / file, "--channel-order", "bgr") == 0
    pixels = pixels_for(model)
    expected = reference.embed(model, pixels[:, ::-1].copy())
    assert relative_error(open_model(tmp_path / file)[0](pixels), expected) < 1e-5


def test_onnx_is_what_the_insightface_package_expects(tmp_path, capsys):
    model, file = trained_looking(image_size=(112, 112)), tmp_path / "face.onnx"
    export(model, file)
    assert capsys.readouterr() == (f"{file}\n", "")
    onnx.checker.check_model(file, full_check=True)
    # With no subtraction in the graph, that package normalises the pixels itself.
    assert not any(node.name.startswith(("Sub", "_minus")) for node in onnx.load(file).graph.node)
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    (source,), (output,) = session.get_inputs(), session.get_outputs()
    assert (source.shape, output.shape) == (["batch", 3, 112, 112], ["batch", 16])
    pixels = pixels_for(model)
    (embeddings,) = session.run(None, {source.name: pixels.astype(np.float32) / 127.5 - 1})
    assert relative_error(embeddings, reference.embed(model, pixels)) < 1e-5


def test_a_size_that_insightface_misroutes_gets_a_note(tmp_path, capsys):
    assert export(trained_looking(image_size=(96, 96)), tmp_path / "face.onnx") == 0
    assert "96x96" in capsys.readouterr().err


def test_mxnet_loads_an_export_as_insightfaces_scripts_do(tmp_path):
    model = trained_looking()
    export(model, tmp_path / "face-symbol.json")
    symbol, weights, statistics = mx.model.load_checkpoint(str(tmp_path / "face"), 0)
    module = mx.mod.Module(symbol.get_internals()["fc1_output"], label_names=None)
    pixels = pixels_for(model)
    module.bind([("data", pixels.shape)], for_training=False)
    module.set_params(weights, statistics)
    module.forward(mx.io.DataBatch([mx.nd.array(pixels, dtype=np.float32)]))
    embeddings = module.get_outputs()[0].asnumpy()
    assert relative_error(embeddings, reference.embed(model, pixels)) < 1e-5


@pytest.mark.parametrize(
    ("output", "existing"), [("a.onnx", "a.onnx"), ("a-symbol.json", "a-0000.params")]
)
def test_a_file_is_replaced_only_when_asked(tmp_path, capsys, output, existing):
    (tmp_path / existing).write_bytes(b"mine")
    assert export(trained_looking(), tmp_path / output) == 1
    assert f"{existing} exists" in capsys.readouterr().err
    assert (tmp_path / existing).read_bytes() == b"mine"
    assert export(trained_looking(), tmp_path / output, "--overwrite") == 0
    assert (tmp_path / existing).read_bytes() != b"mine"


def test_an_unknown_format_and_a_diverged_model_are_refused(tmp_path, capsys):
    model = trained_looking()
    assert export(model, tmp_path / "face.tflite") == 1
    assert "must end in .onnx or -symbol.json" in capsys.readouterr().err
    model.weights["fc.weight"][0, 0] = np.nan
    assert export(model, tmp_path / "face.onnx") == 1
    assert "not finite, in fc.weight" in capsys.readouterr().err
    assert not (tmp_path / "face.onnx").exists()


@pytest.mark.parametrize("source", ["face-symbol.json", "face-0000.params", "."])
def test_the_model_itself_is_never_replaced(tmp_path, capsys, source):
    output = tmp_path / "face-symbol.json"
    assert export(trained_looking(), output) == 0
    before = contents(tmp_path)
    assert main(["export", str(tmp_path / source), "--output", str(output), "--overwrite"]) == 1
    assert "is this command's input" in capsys.readouterr().err
    assert contents(tmp_path) == before
