import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from mpsoftmax.face.trunks.model_options import ModelOptions
from mpsoftmax.face.trunks.store import load_model, save_model
from mpsoftmax.face.trunks.torch import ModuleTrunk
from mpsoftmax.face.verification.models import open_model
from tests.face.trunks.samples import relative_error
from tests.face.verification.graphs import constant, write_graph

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 3, 8, 8), np.uint8)
END = f" {constant('slope', 0.5)} flat = Flatten(z) y = PRelu(flat, slope)"


def weight(name, *shape):
    values = np.random.default_rng(len(shape)).normal(size=shape).round(3).ravel()
    return constant(name, *values, shape=", ".join(map(str, shape)))


def whole(name, *values):
    return constant(name, *values, kind="int64")


@pytest.mark.parametrize(
    "body",
    [
        weight("w", 4, 3, 3, 3) + 'z = Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(x, w)',
        weight("w", 3, 1, 2, 2) + "z = Conv<pads=[0, 1, 2, 1], dilations=[2, 1], group=3>(x, w)",
        "z = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[0, 0, 1, 1]>(x)",
        "z = MaxPool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1>(x)",
        "z = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(x)",
        "z = AveragePool<kernel_shape=[2, 2], pads=[0, 0, 1, 1], count_include_pad=1>(x)",
        weight("s", 8) + "z = PRelu(x, s)",
        whole("p", 0, 0, 1, 0, 0, 0, 2, 1) + 'z = Pad<mode="reflect">(x, p)',
        whole("a", -1) + whole("b", -9) + whole("c", 1) + "z = Slice(x, a, b, c, a)",
        "t = Transpose<perm=[0, 2, 3, 1]>(x) h = HardSigmoid(t) z = Softmax(h)",
        "l = LeakyRelu<alpha=0.3>(x) e = Erf(l) t = Tanh(x) z = Concat<axis=1>(e, t)",
    ],
)
def test_an_operator_gives_onnxruntimes_values(tmp_path, body):
    file = write_graph(tmp_path / "a.onnx", body + END)
    embeddings = ModuleTrunk(load_model(file)).embed(PIXELS)
    assert relative_error(embeddings, open_model(file).embed(PIXELS)) < 1e-5


@pytest.mark.parametrize("x", ["uint8[N, 8, 8, 3]", "float[1, 1, 8, 8]", "float[N, 3, 8, 8]"])
def test_the_input_is_prepared_as_verify_prepares_it(tmp_path, x):
    file = write_graph(tmp_path / "a.onnx", "z = Cast<to=1>(x)" + END, x)
    options = ModelOptions((0, 255), "bgr")
    save_model(load_model(file, options=options), tmp_path / "stored")
    expected = open_model(file, options).embed(PIXELS)
    assert relative_error(open_model(tmp_path / "stored").embed(PIXELS), expected) < 1e-5


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.PReLU(4), nn.ReLU6())
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 4, 1), nn.Sigmoid())
        self.end = nn.Sequential(nn.Linear(144, 6), nn.BatchNorm1d(6))

    def forward(self, x):
        x = self.body(x * torch.tensor([1.0, 2, 3]).view(3, 1, 1))
        return functional.normalize(self.end((x * self.gate(x)).view(x.size(0), -1)))


@pytest.mark.filterwarnings("ignore")
def test_an_exported_network_trains_as_the_original_does(tmp_path):
    torch.manual_seed(0)
    network, images = Network(), torch.tensor(PIXELS) / 127.5 - 1
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "N"}}, "do_constant_folding": False}
    torch.onnx.export(network, images[:1], tmp_path / "a.onnx", dynamo=False, **options)
    trunk = ModuleTrunk(load_model(tmp_path / "a.onnx", options=ModelOptions((-1, 1))))
    for module, inputs in ((network, images), (trunk, torch.tensor(PIXELS))):
        module.train()(inputs)[:, 0].square().sum().backward()
        torch.optim.SGD(module.parameters(), lr=0.05).step()
    assert relative_error(trunk.embed(PIXELS), network.eval()(images).detach().numpy()) < 1e-4


def test_another_operator_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match="the operator Cos"):
        load_model(write_graph(tmp_path / "a.onnx", "z = Cos(x) y = Flatten(z)"))
