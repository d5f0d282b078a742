"""What the tests on simulated GPUs share."""

import json
import os
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

from mpsoftmax.gluon.compat import mx

SM = int(os.environ["SIMULATED_GPUS_SM"])


def gpus(count):
    return [mx.gpu(number) for number in range(count)]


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
