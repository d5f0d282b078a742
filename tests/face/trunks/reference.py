"""The published architectures once more, as float64 functions of arcface_torch's weight names."""

import itertools

import torch
import torch.nn.functional as F


def embed(model, pixels):
    network = _Network({k: torch.tensor(w, dtype=torch.float64) for k, w in model.weights.items()})
    forward = getattr(network, model.spec.name.rstrip("0123456789"))
    return forward(torch.tensor(pixels, dtype=torch.float64) / 127.5 - 1).numpy()


class _Network:
    def __init__(self, weights):
        self.weights = weights

    def conv(self, x, name, stride=1, pad=True):
        weight = self.weights[f"{name}.weight"]
        padding = weight.shape[2] // 2 if pad else 0
        return F.conv2d(x, weight, None, stride, padding, groups=x.shape[1] // weight.shape[1])

    def norm(self, x, name):
        roles = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(x, *(self.weights[f"{name}.{role}"] for role in roles), eps=1e-5)

    def prelu(self, x, name):
        return F.prelu(x, self.weights[f"{name}.weight"])

    def project(self, x, dense, norm):
        weight, bias = self.weights[f"{dense}.weight"], self.weights.get(f"{dense}.bias")
        return self.norm(F.linear(x.flatten(1), weight, bias), norm)

    def small(self, x):
        for stage in ("stage1", "stage2", "stage3"):
            x = F.max_pool2d(self.norm(self.conv(x, f"{stage}.0"), f"{stage}.1").relu(), 2)
        return self.project(x, "fc", "features")

    def iresnet(self, x):
        x = self.prelu(self.norm(self.conv(x, "conv1"), "bn1"), "prelu")
        for stage, unit in itertools.product(range(1, 5), range(30)):
            at = f"layer{stage}.{unit}"
            if f"{at}.conv1.weight" in self.weights:
                y = self.norm(self.conv(self.norm(x, f"{at}.bn1"), f"{at}.conv1"), f"{at}.bn2")
                y = self.conv(self.prelu(y, f"{at}.prelu"), f"{at}.conv2", 1 if unit else 2)
                if unit == 0:
                    x = self.norm(self.conv(x, f"{at}.downsample.0", 2), f"{at}.downsample.1")
                x = x + self.norm(y, f"{at}.bn3")
        return self.project(self.norm(x, "bn2"), "fc", "features")

    def mobilefacenet(self, x):
        def unit(x, at, stride=1, pad=True, activate=True):
            x = self.norm(self.conv(x, f"{at}.layers.0", stride, pad), f"{at}.layers.1")
            return self.prelu(x, f"{at}.layers.2") if activate else x

        def bottleneck(x, at, stride):
            x = unit(unit(x, f"{at}.layers.0"), f"{at}.layers.1", stride)
            return unit(x, f"{at}.layers.2", activate=False)

        x = unit(unit(x, "layers.0", 2), "layers.1")
        for place, repeats in (2, 4), (4, 6), (6, 2):
            x = bottleneck(x, f"layers.{place}", 2)
            for repeat in range(repeats):
                x = x + bottleneck(x, f"layers.{place + 1}.layers.{repeat}", 1)
        x = unit(unit(x, "conv_sep"), "features.layers.0", pad=False, activate=False)
        return self.project(x, "features.layers.2", "features.layers.3")
