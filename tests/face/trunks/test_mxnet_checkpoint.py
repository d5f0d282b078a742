"""MXNet models as other projects save them."""

import numpy as np
import pytest

from mpsoftmax.cli import main
from mpsoftmax.face.trunks.model_options import ModelOptions
from mpsoftmax.face.verification.models import open_model
from mpsoftmax.gluon.compat import mx
from tests.face.trunks.samples import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:Cannot decide type")

sym = mx.sym
DATA = sym.var("data", shape=(0, 3, 16, 16))
# Blocks of colour, since neighbouring pixels of a photograph are alike.
PIXELS = (
    np.random.default_rng(0).integers(20, 210, (8, 3, 4, 4), np.uint8).repeat(4, 2).repeat(4, 3)
)


def scaled(low, high):
    return PIXELS / 255 * (high - low) + low


def conv(x):
    return sym.Convolution(x, num_filter=8, kernel=(3, 3), pad=(1, 1), name="conv")


def norm(x):
    return sym.BatchNorm(x, momentum=0, name="norm")


def dense(x, name="vector", width=6):
    return sym.FullyConnected(x, num_hidden=width, name=name)


def save(folder, outputs, embedding, pixels, trained=True):
    """Returns the file, and what MXNet makes of `pixels`, on which BatchNorm was trained."""
    block = mx.gluon.SymbolBlock(embedding, DATA)
    generator = np.random.default_rng(0)
    shapes, _, statistics = embedding.infer_shape(data=pixels.shape)
    names = embedding.list_arguments() + embedding.list_auxiliary_states()
    for name, shape in zip(names[1:], shapes[1:] + statistics):
        fresh = np.full(shape, float(name.endswith("var")))
        random = generator.normal(0, 0.2, shape).astype(np.float16)
        block.params[name].shape = shape
        block.params[name].initialize(mx.init.Zero())
        block.params[name].set_data(mx.nd.array(fresh if "moving" in name else random))
    if trained:
        with mx.autograd.record():
            output = block(mx.nd.array(pixels))
        output.backward()
    weights = {name: parameter.data() for name, parameter in block.params.items()}
    mx.model.save_checkpoint(str(folder / "net"), 0, sym.Group(outputs), weights, {})
    return folder / "net-symbol.json", block(mx.nd.array(pixels)).asnumpy()


def assert_embeds(file, expected, **options):
    assert relative_error(open_model(file, ModelOptions(**options))[0](PIXELS), expected) < 1e-4


@pytest.mark.parametrize("start", [lambda x: norm(conv(x)), lambda x: conv(norm(x))])
@pytest.mark.parametrize("ends", [(0, 255), (0, 1), (-1, 1), (-127.5, 127.5)])
def test_the_first_batchnorm_shows_the_range_of_pixels(tmp_path, start, ends):
    embedding = dense(start(DATA))
    assert_embeds(*save(tmp_path, [embedding], embedding, scaled(*ends)))


@pytest.mark.parametrize(
    ("start", "ends"),
    [
        (lambda x: (x - 127.5) / 128, (0, 255)),
        (lambda x: x / 255, (0, 255)),
        (lambda x: x * 2 - 1, (0, 1)),
        (lambda x: x, (0, 255)),
    ],
)
def test_the_first_operators_show_it_without_statistics(tmp_path, start, ends):
    embedding = dense(norm(conv(start(DATA))))
    assert_embeds(*save(tmp_path, [embedding], embedding, scaled(*ends), trained=False))


@pytest.mark.parametrize("output", ["out.onnx", "out-symbol.json"])
@pytest.mark.parametrize("told", [False, True])
def test_an_export_takes_the_usual_pixels(tmp_path, capsys, output, told):
    embedding = dense(sym.tanh(conv(DATA)) if told else norm(conv(DATA)))
    pixels = scaled(-1, 1)[:, ::-1] if told else scaled(0, 1)
    file, expected = save(tmp_path, [embedding], embedding, pixels)
    options = "--pixel-range -1 1 --channel-order bgr".split() * told  # noqa: SIM905
    assert main(["export", str(file), "--output", str(tmp_path / output), *options]) == 0
    said = "BGR pixels from -1 to 1" if told else "RGB pixels from 0 to 1"
    assert said in capsys.readouterr().err
    assert_embeds(tmp_path / output, expected)


def test_layers_that_were_trained_in_float16_run_on_a_cpu(tmp_path):
    def network(kind):
        return dense(sym.Cast(dense(conv(sym.Cast(DATA, kind) / 128), "half"), "float32"))

    file, expected = save(tmp_path, [network("float16")], network("float32"), PIXELS)
    parameters = str(tmp_path / "net-0000.params")
    mx.nd.save(parameters, {k: v.astype("float16") for k, v in mx.nd.load(parameters).items()})
    assert_embeds(file, expected)


@pytest.mark.parametrize(
    "outputs",
    [
        lambda maps, vector: [vector, dense(vector, "logits", 50)],
        lambda maps, vector: [dense(sym.L2Normalization(vector), "logits", 3), vector],
        lambda maps, vector: [maps, sym.sum(vector, axis=1, keepdims=True), vector],
        lambda maps, vector: [sym.SoftmaxOutput(dense(vector, "logits")), sym.BlockGrad(vector)],
    ],
    ids=["logits", "logits first", "maps and a score", "a loss"],
)
def test_the_embedding_is_found_among_other_outputs(tmp_path, outputs):
    maps = conv(DATA / 255)
    vector = dense(maps)
    assert_embeds(*save(tmp_path, outputs(maps, vector), vector, PIXELS))


def test_a_network_that_also_takes_labels(tmp_path):
    vector = dense(conv(DATA / 255))
    logits = sym.broadcast_sub(dense(vector, "logits"), sym.var("data1"))
    file, expected = save(tmp_path, [logits, vector], vector, PIXELS)
    file.write_text(file.read_text().replace('"data"', '"data0"'))
    assert_embeds(file, expected)


def test_outputs_that_could_each_be_the_embedding_are_named(tmp_path):
    maps = conv(DATA / 255)
    vector = dense(maps)
    file, expected = save(tmp_path, [dense(maps, "age"), vector], vector, PIXELS)
    with pytest.raises(ValueError, match="any of age, vector; choose with --embedding-output"):
        open_model(file)
    assert_embeds(file, expected, embedding_output="vector")
    with pytest.raises(ValueError, match="no layer 'sex'; its outputs are age, vector"):
        open_model(file, ModelOptions(embedding_output="sex"))
    with pytest.raises(ValueError, match=r"shape \(2, 8, 16, 16\), not \(batch, width\)"):
        open_model(file, ModelOptions(embedding_output="conv_output"))
