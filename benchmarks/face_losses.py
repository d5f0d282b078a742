"""Do the first losses of a face run track those of a dense float32 ArcFace head?

    python -m benchmarks.face_losses --data lfw112/peopleDevTrain.txt

Two copies of one trunk see the same batches, in the same precision. One has the sharded head, as
in `mpsoftmax train`, whose flags this takes. The other has a plain matrix and torch.optim.SGD.
"""

import argparse
import json
import math
from contextlib import closing

import torch
import torch.nn.functional as F

from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.training.inputs import Feed, open_training_set
from mpsoftmax.face.training.torch import TorchFaceLearner
from mpsoftmax.face.trunks.model import random_model
from mpsoftmax.face.trunks.torch import Trunk
from mpsoftmax.run import settings
from mpsoftmax.run.devices import Devices

ALLOWED = 0.01


def dense_arcface(embeddings, weight, labels, margin, scale):
    cosines = F.normalize(embeddings) @ F.normalize(weight).T
    target = cosines.gather(1, labels[:, None])
    angle = target.acos() + margin
    target = torch.where(angle < math.pi, angle.cos(), target - margin * math.sin(margin))
    return F.cross_entropy(scale * cosines.scatter(1, labels[:, None], target), labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    settings.add_flags(parser, FaceConfig)
    parser.set_defaults(steps=50, lr=0.001, pairs=[])
    config = settings.load(FaceConfig, settings.find_config("lfw"), parser.parse_args())
    devices = Devices("torch", 1, torch.cuda.is_available())
    device = "cuda" if devices.on_gpu else "cpu"
    dataset, model = open_training_set(config), random_model(config.trunk_spec(), config.seed)
    learner = TorchFaceLearner(model, dataset.num_classes, config, devices)

    trunk = Trunk(model).to(device, memory_format=torch.channels_last)
    weight = torch.tensor(learner.head.get_weight(), device=device, requires_grad=True)
    weights = [*trunk.parameters(), weight]
    optimizer = torch.optim.SGD(
        weights, config.lr, config.momentum, weight_decay=config.weight_decay
    )
    dtype = getattr(torch, learner.precision)

    sharded, dense = [], []
    with closing(Feed(dataset, config, devices).steps(0, config.steps)) as steps:
        for (batch,) in steps:
            sharded.append(learner.step([batch], config.lr)().loss)
            images, labels = (torch.tensor(array, device=device) for array in batch)
            with torch.autocast(device, dtype, enabled=dtype != torch.float32):
                embeddings = trunk(images.permute(0, 3, 1, 2))
            loss = dense_arcface(embeddings, weight, labels, *config.margin, config.scale)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trunk.parameters(), config.clip_norm or math.inf)
            optimizer.step()
            dense.append(loss.item())

    worst = max(abs(ours / theirs - 1) for ours, theirs in zip(sharded, dense))
    results = {
        "device": torch.cuda.get_device_name() if devices.on_gpu else "cpu",
        "engine": learner.head.engine,
        "precision": learner.precision,
        "worst_relative_difference": worst,
        "sharded": [round(loss, 4) for loss in sharded],
        "dense": [round(loss, 4) for loss in dense],
    }
    print(json.dumps(results))
    if not all(map(math.isfinite, sharded + dense)) or worst > ALLOWED:
        raise SystemExit(f"the losses differ by more than {ALLOWED:.0%}")


if __name__ == "__main__":
    main()
