"""A whole training step of a model of Llama-3.2-1B's shape: stock, with Liger's loss, and fused.

    pip install ".[huggingface]" liger-kernel
    python -m benchmarks.llama_step --output benchmarks/results/llama_step.json

The weights are random and in bfloat16. A step is both passes and AdamW, on 4 × 2,048 tokens.
"""

import argparse
import importlib.metadata
import statistics
import time
from functools import partial
from pathlib import Path
from types import MethodType

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks import timing
from mpsoftmax.huggingface import fuse_loss

SHAPE = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
TOKENS, STEPS = (4, 2048), 3


def liger(model) -> None:
    """What `apply_liger_kernel_to_llama` does for the loss alone."""
    from liger_kernel.transformers.model.llama import lce_forward

    model.forward = MethodType(lce_forward, model)


PATCHES = {"stock": lambda model: None, "Liger": liger, "mpsoftmax": fuse_loss}


def patch(model, name: str) -> None:
    """The contenders share one model, so first the earlier patch is removed."""
    vars(model).pop("forward", None)
    PATCHES[name](model)


def both_passes(model, tokens: torch.Tensor) -> torch.Tensor:
    model.zero_grad()
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return loss.detach()


def differences(model, tokens: torch.Tensor) -> dict[str, list[float]]:
    """Of the loss and of the tied weight's gradient, relative to the stock model's."""
    found = {}
    for name in PATCHES:
        patch(model, name)
        found[name] = (both_passes(model, tokens), model.lm_head.weight.grad)
    return {name: list(map(timing.relative_error, found[name], found["stock"])) for name in found}


def measure(model, optimizer, tokens: torch.Tensor, name: str) -> dict:
    patch(model, name)
    torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(1 + STEPS):
        started = time.perf_counter()
        both_passes(model, tokens)
        optimizer.step()
        torch.cuda.synchronize()
        times.append(round(1000 * (time.perf_counter() - started), 1))
    peak_gib = round(torch.cuda.max_memory_allocated() / 2**30, 2)
    return {"ms": statistics.median(times[1:]), "peak_gib": peak_gib}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path, help="JSON file for the figures")
    args = parser.parse_args()

    torch.manual_seed(0)
    with torch.device("cuda"):
        config = LlamaConfig(**SHAPE, tie_word_embeddings=True)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(config.vocab_size, TOKENS)
    errors = differences(model, tokens)
    if not (errors["mpsoftmax"][0] < 1e-4 and errors["mpsoftmax"][1] < 5e-2):
        raise SystemExit(f"wrong result: {errors}")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    version = importlib.metadata.version("transformers")
    results = timing.Results(args.output, transformers=version, rounds=args.rounds, steps=STEPS)
    runs = {name: partial(measure, model, optimizer, tokens, name) for name in PATCHES}
    for name, row in timing.in_rounds(runs, args.rounds).items():
        results.add(loss=name, **row, differences=errors[name])


if __name__ == "__main__":
    main()
