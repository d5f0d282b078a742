"""What the tests on simulated GPUs share."""

import json
import os
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

from mpsoftmax import AdaFace, ArcFace, CombinedMargin, CosFace, CurricularFace, MagFace
from mpsoftmax.gluon.compat import mx

SM = int(os.environ["SIMULATED_GPUS_SM"])
# Head options, by test id. A new line here is tested on both engines.
OPTIONS = {
    "arcface": {"margin": ArcFace()},
    "plain": {},
    "caller-normalised": {"margin": ArcFace(), "normalize_embeddings": False},
    "cosface": {"margin": CosFace()},
    "combined": {"margin": CombinedMargin(1.1, 0.3, 0.2)},
    "adaface": {"margin": AdaFace()},
    "bias-smoothed-ignored": {"use_bias": True, "label_smoothing": 0.1, "ignore_index": -100},
    "sampled": {"margin": ArcFace(), "sample_rate": 0.2},
    "sampled-plain": {"sample_rate": 0.2},
    "drawn": {"margin": ArcFace(), "gradient_samples": 2},
    "recomputed": {"margin": ArcFace(), "memory_budget": 0},
    "magface": {"margin": MagFace()},
    "curricular": {"margin": CurricularFace()},
    "filtered": {"margin": CosFace(), "interclass_threshold": 0.4},
    "capped": {"softcap": 30.0},
    "centers": {"margin": ArcFace(), "sub_centers": 3},
}


def gpus(count):
    return [mx.gpu(number) for number in range(count)]


def count_operators(function, folder):
    """By name. MXNet's profiler counts them, so copies and the backward pass are included."""
    mx.nd.waitall()
    mx.profiler.set_config(aggregate_stats=True, filename=str(folder / "profile.json"))
    mx.profiler.set_state("run")
    function()
    mx.nd.waitall()
    mx.profiler.set_state("stop")
    ran = json.loads(mx.profiler.dumps(reset=True, format="json"))["Time"]["operator"]
    return Counter({name: row["Count"] for name, row in ran.items() if name != "DeleteVariable"})


class Calls:
    """Reads the log that the stand-in libraries write. README.md lists its kinds and fields."""

    def __init__(self):
        self._log = Path(os.environ["SIMULATED_GPUS_LOG"])
        self.clear()

    def clear(self):
        mx.nd.waitall()
        self._start = self._log.stat().st_size

    def of(self, kind):
        mx.nd.waitall()
        with self._log.open() as log:
            log.seek(self._start)
            calls = (json.loads(line) for line in log)
            return [SimpleNamespace(**call) for call in calls if call["kind"] == kind]

    def per_device(self, kind):
        return Counter(call.device for call in self.of(kind))
