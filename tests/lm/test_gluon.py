import argparse
import json

import numpy as np
import pytest

from benchmarks.lm_losses import both_losses
from mpsoftmax.gluon.compat import mx
from mpsoftmax.lm.config import LMConfig
from mpsoftmax.lm.gluon import GluonVocabulary, Trunk
from mpsoftmax.lm.job import LMJob
from mpsoftmax.lm.text import Split, Vocabulary
from mpsoftmax.run import settings
from mpsoftmax.run.devices import choose_devices


@pytest.mark.parametrize(
    ("max_words", "min_count"), [(999, 1), (30, 1), (3, 1), (999, 3), (9, 999)]
)
def test_gluonnlp_gives_the_same_words_and_batches(max_words, min_count):
    draws = np.random.default_rng(0).zipf(1.3, 500)
    tokens = [f"{'aZé'[n % 3]}{n}" for n in draws] + ["<unk>", "<pad>", "<eos>"]
    ours, theirs = (
        k.build(tokens[99:], max_words, min_count) for k in (Vocabulary, GluonVocabulary)
    )
    assert ours.words == theirs.words
    for streams in (1, 7):
        plain, through_gluonnlp = (Split(tokens, v, streams, 5) for v in (ours, theirs))
        np.testing.assert_array_equal(plain.inputs, through_gluonnlp.inputs)
        np.testing.assert_array_equal(plain.targets, through_gluonnlp.targets)


@pytest.mark.parametrize(
    "flags", ["--gpus 8 --steps 20 --layers 1", "--gpus 2 --steps 15 --no-tied --lr 5"]
)
def test_the_losses_follow_gluonnlps_dense_model(tiny, flags):
    parser = argparse.ArgumentParser()
    settings.add_flags(parser, LMConfig)
    args = parser.parse_args(f"{tiny} --framework gluon --dropout 0 {flags}".split())
    config = settings.load(LMConfig, settings.find_config("ptb_medium"), args)
    sharded, dense = both_losses(LMJob(config, choose_devices(config, True)))
    assert len(dense) == config.steps and min(dense) < 0.99 * dense[0]
    np.testing.assert_allclose(sharded, dense, rtol=1e-4)


def test_there_is_dropout_between_the_layers():
    encoder = Trunk("lstm", 5, 8, 8, 2, 0.5, True).encoder
    encoder.initialize(mx.init.Uniform(1))
    x, state = mx.nd.ones((3, 4, 8)), [mx.nd.zeros((4, 8))] * 4
    with mx.autograd.record():
        training = encoder(x, state)[0].asnumpy()
    assert np.abs(training - encoder(x, state)[0].asnumpy()).max() > 0.01


@pytest.mark.parametrize("tied", [True, False])
def test_no_dropout_is_left_to_cudnn_which_the_seed_does_not_reach(tied):
    trunk = Trunk("lstm", 5, 8, 8, 2, 0.5, tied)
    outputs = trunk(mx.sym.var("x"), [mx.sym.var(f"state{n}") for n in range(4)])[0]
    nodes = json.loads(outputs.tojson())["nodes"]
    dropouts, lstms = ([n["attrs"] for n in nodes if n["op"] == op] for op in ("Dropout", "RNN"))
    assert len(dropouts) == 3 and [float(lstm["p"]) for lstm in lstms] == [0, 0]
    # cuDNN has no dropout that shares a mask along axes.
    assert all(one.get("cudnn_off") == "True" or one["axes"] == "(0,)" for one in dropouts)
