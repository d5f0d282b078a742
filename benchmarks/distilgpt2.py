"""Does `Trainer` fine-tune a real model to the same losses with `fuse_loss` as without?

    pip install ".[huggingface,text]" accelerate
    python -m benchmarks.distilgpt2
    torchrun --standalone --nproc-per-node 2 -m benchmarks.distilgpt2

The model is downloaded by name, and trained on the CPU in float32, on padded sentences of Penn
Treebank. The saved model is then loaded as a stock one, and scored on other sentences.
"""

import argparse
import json
import tempfile

import torch
import transformers
import treebank

from mpsoftmax.huggingface import fuse_loss

ALLOWED = 1e-4


def sentences(tokenizer, split: str, count: int) -> list[dict]:
    lines = treebank.penn[split].splitlines()[2 : 2 + count]
    return [tokenizer(line.strip()) for line in lines]


def fine_tune(name: str, steps: int, fused: bool, folder: str) -> dict:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    held_out = collate(sentences(tokenizer, "valid", 8))

    def load(source: str):
        return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)

    @torch.no_grad()
    def score(model) -> float:
        return float(model.eval()(**held_out).loss)

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        report_to="none",
    )
    model, data = load(name), sentences(tokenizer, "train", 1000)
    before = score(model)
    trainer = transformers.Trainer(fuse_loss(model) if fused else model, arguments, collate, data)
    trainer.train()
    trainer.save_model()
    if not trainer.is_world_process_zero():
        return {}
    return {
        "processes": arguments.world_size,
        "losses": [row["loss"] for row in trainer.state.log_history[:steps]],
        "held_out": {"before": before, "after": score(model), "reloaded": score(load(folder))},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        stock, fused = (fine_tune(args.model, args.steps, f, folder) for f in (False, True))
    if not fused:
        return
    found, expected = (
        torch.tensor([*r["losses"], *r["held_out"].values()]) for r in (fused, stock)
    )
    worst = float((found / expected - 1).abs().max())
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    results = {"model": args.model, **versions, "stock": stock, "fused": fused}
    print(json.dumps(results | {"worst_difference": worst}))
    if not worst < ALLOWED:
        raise SystemExit(f"the losses differ by more than {ALLOWED}")


if __name__ == "__main__":
    main()
