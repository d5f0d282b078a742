"""Starts, disturbs and compares runs. Forking from a server spares each process its imports."""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from mpsoftmax import cli
from mpsoftmax.core.checkpoint import Checkpoint
from mpsoftmax.face.training.recipe import FaceJob
from mpsoftmax.face.trunks.store import load_model
from mpsoftmax.run import checkpoints
from tests.forks import start_process
from tests.plots import save_blank

PATIENCE = 200


def stored_arrays(checkpoint):
    manifests = sorted(checkpoint.rglob("*.json"))
    opened = {str(m.relative_to(checkpoint)): Checkpoint(m.parent, m.stem) for m in manifests}
    return {(file, name): one.whole(name) for file, one in opened.items() for name in one.shapes}


def metric_lines(run):
    rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [
        {key: row[key] for key in row.keys() - {"images_per_second", "memory_gib"}} for row in rows
    ]


def losses(run):
    return [row["loss"] for row in metric_lines(run) if "loss" in row]


def steps_kept(run):
    return [int(path.name.removeprefix("step-")) for path in checkpoints.stored(Path(run))]


def assert_same_run(run, expected):
    assert metric_lines(run) == metric_lines(expected)
    np.testing.assert_equal(
        *(stored_arrays(checkpoints.stored(Path(r))[-1]) for r in (run, expected))
    )
    for model in Path(expected).glob("*/model.safetensors"):
        ours = load_model(Path(run, model.parent.name))
        np.testing.assert_equal(ours.weights, load_model(model).weights)


def signalling(number, step, job=FaceJob):
    """A job's `learning_rate` that signals its own process during that step."""
    plain = job.learning_rate

    def learning_rate(self, before, scores):
        if before + 1 == step:
            signal.raise_signal(number)
        return plain(self, before, scores)

    return learning_rate


def _main(arguments, folder, log, environment, fault):
    os.chdir(folder)
    os.environ.update(environment)
    Figure.savefig = save_blank
    with open(log, "w") as file:
        os.dup2(file.fileno(), 2)
    if fault is not None:
        fault()
    sys.exit(cli.main(arguments))


class Process:
    """The command, in a process of its own that calls `fault` first."""

    def __init__(self, arguments, log="log", environment=(), fault=None):
        self.log = Path(log)
        self.process = start_process(_main, arguments, Path.cwd(), log, dict(environment), fault)

    def end(self):
        """The exit status and the last line."""
        self.process.join(PATIENCE)
        self.process.kill()
        return self.process.exitcode, self.log.read_text().rstrip().rpartition("\n")[2]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def start_ranks(arguments, size, faults=()):
    """As torchrun would start them, with each on a machine of its own."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)}
    shared |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    return [
        Process(arguments, f"log{rank}", {**shared, "RANK": str(rank)}, dict(faults).get(rank))
        for rank in range(size)
    ]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
