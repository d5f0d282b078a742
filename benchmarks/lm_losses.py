"""Do the losses of a Gluon language model on 8 contexts follow those of a dense one?

    python -m benchmarks.lm_losses --batch-size 8 --bptt 10

The dense model is gluonnlp's own, decoder and all, on one context under gluon.Trainer. Both start
from the same weights, without dropout. This takes the flags of `mpsoftmax train-lm`.
"""

import argparse
import json

import numpy as np

from mpsoftmax.gluon.compat import mx
from mpsoftmax.lm.config import LMConfig
from mpsoftmax.lm.gluon import gluonnlp
from mpsoftmax.lm.job import LMJob
from mpsoftmax.lm.text import PADDING
from mpsoftmax.run import settings
from mpsoftmax.run.devices import choose_devices

ALLOWED = 1e-3


def dense_copy(learner):
    spec, weights = learner.spec, learner.get_trunk()
    model = gluonnlp.model.train.StandardRNN(
        "lstm", len(spec.words), spec.width, spec.width, spec.layers, 0, spec.tied
    )
    model.initialize()
    model.decoder[0].weight.set_data(mx.nd.array(learner.head.get_weight()))
    if not spec.tied:
        model.embedding[0].weight.set_data(mx.nd.array(weights.pop("embedding")))
    for parameter, array in zip(model.encoder.params.values(), weights.values(), strict=True):
        parameter.set_data(mx.nd.array(array))
    return model


def dense_losses(model, job):
    config, parameters = job.config, model.collect_params()
    trainer = mx.gluon.Trainer(parameters, "sgd", {"learning_rate": config.lr})
    for (batch,) in job.batches(0):
        if batch.times.start == 0:
            state = model.begin_state(batch_size=config.batch_size)
        inputs = mx.nd.array(batch.split.inputs[batch.times])
        targets = mx.nd.array(batch.split.targets[batch.times])
        counted = targets != PADDING
        with mx.autograd.record():
            logits, state, *_ = model(inputs, [part.detach() for part in state])
            loss = -(logits.log_softmax().pick(targets) * counted).sum() / counted.sum()
        loss.backward()
        mx.gluon.utils.clip_global_norm([p.grad() for p in parameters.values()], config.clip_norm)
        trainer.step(1)
        yield float(loss.asscalar())


def both_losses(job):
    dense = list(dense_losses(dense_copy(job.learner), job))
    return [job.learner.step(batches, job.config.lr)().loss for batches in job.batches(0)], dense


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    settings.add_flags(parser, LMConfig)
    parser.set_defaults(framework="gluon", gpus=8, steps=100, lr=1, dropout=0)
    config = settings.load(LMConfig, settings.find_config("ptb_medium"), parser.parse_args())
    sharded, dense = both_losses(LMJob(config, choose_devices(config, cpu_will_do=True)))
    worst = float(np.abs(np.divide(sharded, dense) - 1).max())
    print(json.dumps({"first": sharded[0], "last": sharded[-1], "worst_difference": worst}))
    if not worst < ALLOWED:
        raise SystemExit(f"the losses differ by more than {ALLOWED:.1%}")


if __name__ == "__main__":
    main()
