import json

import numpy as np
import onnxruntime
import pytest
import torch

from mpsoftmax import cli
from mpsoftmax.face.export.names import CLASSES
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.trunks.store import save_model
from mpsoftmax.gluon.compat import mx
from mpsoftmax.run import settings
from mpsoftmax.run.class_names import ClassNames
from mpsoftmax.torch import ShardedSoftmaxHead
from tests.face.trunks import reference
from tests.face.trunks.samples import relative_error, trained_looking

MODEL = trained_looking()
NAMES = ["José", 'a "b" \\', *(f"p{number}" for number in range(9))]


@pytest.mark.parametrize("keys", [{"scale": 20}, {"sub_centers": 3}, {"loss": "softmax"}])
def test_the_logits_and_names_are_the_heads(tmp_path, monkeypatch, keys):
    monkeypatch.chdir(tmp_path)
    config = FaceConfig(steps=1, **keys)
    head = ShardedSoftmaxHead(len(NAMES), MODEL.spec.embedding_size, **config.head_options())
    save_model(MODEL, "run/best")
    assert cli.main(["export", "run", "--classifier", "--output", "a.onnx"]) == 1
    head.save("run/best/head")
    ClassNames(NAMES).save(tmp_path / "run/best/labels.json")
    (tmp_path / "run/config.yaml").write_text(settings.dump(config))
    pixels = np.random.default_rng(0).integers(0, 256, (6, 3, *MODEL.spec.image_size), np.uint8)
    classes, scores = head.predict(torch.tensor(reference.embed(MODEL, pixels)), k=4)

    for file in ("a.onnx", "a-symbol.json"):
        assert cli.main(["export", "run", "--classifier", "--output", file]) == 0
    session = onnxruntime.InferenceSession("a.onnx")
    logits, labels = session.run(["logits", "label"], {"input": pixels / np.float32(127.5) - 1})
    assert labels.tolist() == [NAMES[best] for best in classes[:, 0]]
    block = mx.gluon.SymbolBlock.imports("a-symbol.json", ["data"], "a-0000.params")
    for found in (logits, block(mx.nd.array(pixels)).asnumpy()):
        assert np.array_equal(np.argsort(-found)[:, :4], classes)
        assert relative_error(-np.sort(-found)[:, :4], scores.numpy()) < 1e-5
    stored = session.get_modelmeta().custom_metadata_map[CLASSES]
    assert json.loads(stored) == json.loads(mx.sym.load("a-symbol.json").attr(CLASSES)) == NAMES
