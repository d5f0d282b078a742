"""Timing on a GPU, and results as data."""

import gc
import importlib.metadata
import itertools
import json
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

WARM_UP_SECONDS, WINDOW_SECONDS, WINDOWS = 0.4, 0.2, 5


def time_steps(step: Callable[[], object]) -> dict:
    """Milliseconds a step over windows of back-to-back steps, and the peak memory meanwhile.

    Under sustained products a card's clock swings against its power limit. So the warm-up lets it
    reach that limit, and each window spans many steps.
    """
    step()
    started, done = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < WARM_UP_SECONDS:
        for _ in range(4):
            step()
        torch.cuda.synchronize()
        done += 4
    steps = math.ceil(WINDOW_SECONDS * done / elapsed)
    torch.cuda.reset_peak_memory_stats()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(WINDOWS + 1)]
    step()
    events[0].record()
    for event in events[1:]:
        for _ in range(steps):
            step()
        event.record()
    torch.cuda.synchronize()
    times = [round(a.elapsed_time(b) / steps, 3) for a, b in itertools.pairwise(events)]
    return {
        "ms": statistics.median(times),
        "range_ms": [min(times), max(times)],
        "peak_gib": round(_peak_bytes() / 2**30, 3),
    }


def in_rounds(runs: dict[str, Callable[[], dict]], rounds: int) -> dict[str, dict]:
    """Each run's median round, and the range of its rounds. Taking turns evens out drift."""
    rows: dict[str, list[dict]] = {name: [] for name in runs}
    for _, name in itertools.product(range(rounds), runs):
        free_memory()
        rows[name].append(runs[name]())
    for own in rows.values():
        own.sort(key=lambda row: row["ms"])
    if rounds == 1:
        return {name: own[0] for name, own in rows.items()}
    return {
        name: own[rounds // 2] | {"range_ms": [own[0]["ms"], own[-1]["ms"]]}
        for name, own in rows.items()
    }


def _peak_bytes() -> int:
    """Allocated memory, and what CUDA graphs hold besides."""
    pools = [s for s in torch.cuda.memory_snapshot() if s["segment_pool_id"] != (0, 0)]
    return torch.cuda.max_memory_allocated() + sum(
        s["total_size"] - s["allocated_size"] for s in pools
    )


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def bare_products(batch: int, classes: int, width: int) -> Callable[[], None]:
    """The three bfloat16 products of a step, on random data and with nothing between them."""
    x, weight = (torch.randn(n, width, device="cuda").bfloat16() for n in (batch, classes))
    logits = x @ weight.T
    x_gradient, weight_gradient = torch.empty_like(x), torch.empty_like(weight)

    def step() -> None:
        torch.mm(x, weight.T, out=logits)
        torch.mm(logits, weight, out=x_gradient)
        torch.mm(logits.T, x, out=weight_gradient)

    return step


def time_bare_products(batch: int, classes: int, width: int) -> dict:
    return time_steps(bare_products(batch, classes, width))


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float(f"{(actual.double() - expected).norm() / expected.norm():.2e}")


def print_profile(step: Callable[[], object], steps: int = 5) -> list[dict]:
    """Each kernel's GPU milliseconds and launches per step."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
    kernels = [
        {
            "kernel": k.key[:60],
            "ms": round(k.device_time_total / steps / 1e3, 3),
            "launches": k.count / steps,
        }
        for k in sorted(profile.key_averages(), key=lambda k: -k.device_time_total)
        if k.device_time_total
    ]
    rest = {key: round(sum(k[key] for k in kernels[7:]), 3) for key in ("ms", "launches")}
    rows = [*kernels[:7], {"kernel": "all others", **rest}]
    for row in rows:
        print("   ", *row.values())
    return rows


class Results:
    """Prints each row, and rewrites the file so that an interrupted run keeps what it has."""

    def __init__(self, path: Path | None, **method: object) -> None:
        versions = {name: importlib.metadata.version(name) for name in ("torch", "triton")}
        self.path, self.rows = path, []
        self.head = {"card": torch.cuda.get_device_name(), **versions, **method}
        self.head["window_seconds"] = WINDOW_SECONDS
        print(self.head)

    def add(self, **row: object) -> None:
        self.rows.append(row)
        print(*(value for key, value in row.items() if key != "profile"), flush=True)
        if self.path is not None:
            rows = ",\n  ".join(json.dumps(row) for row in self.rows)
            self.path.write_text(f'{json.dumps(self.head)[:-1]},\n "rows": [\n  {rows}\n ]}}\n')
