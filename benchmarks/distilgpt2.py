"""With the head as its output layer, does distilgpt2 have its own loss and gradients?

    pip install transformers
    python -m benchmarks.distilgpt2

The model is downloaded by name. The head takes the place of `lm_head`, and a `ShardedEmbedding`
that of the token embedding, so the weights stay tied. The batch is padded, as real ones are.
The reference is the unchanged model in float64: in float32 its own rounding is the larger error.
"""

import argparse
import copy
import json

import torch
import transformers

from mpsoftmax.torch import ShardedEmbedding, ShardedSoftmaxHead

ALLOWED = 1e-4
PADDING = -100
TEXTS = [
    "The ferry leaves the harbour at seven, and reaches the island before the shops open.",
    "Split the last layer over the devices, and add up what each of them found.",
    "It rained.",
    "A vocabulary of fifty thousand words needs a matrix with as many rows, one for each word.",
]


def own_pass(model, tokens, mask, labels):
    # Given the labels, the model would round its logits to float32.
    logits = model(tokens, attention_mask=mask).logits
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    loss.backward()
    return loss.detach(), {name: p.grad for name, p in model.transformer.named_parameters()}


def sharded_pass(trunk, tokens, mask, labels):
    head = ShardedSoftmaxHead(*trunk.wte.weight.shape, ignore_index=PADDING)
    head.set_weight(trunk.wte.weight)
    trunk.wte = ShardedEmbedding(head)
    hidden = trunk(tokens, attention_mask=mask).last_hidden_state
    loss = head(hidden[:, :-1], labels[:, 1:])
    loss.backward()
    gradients = {name: p.grad for name, p in trunk.named_parameters()}
    return loss.detach(), {**gradients, "wte.weight": head.weight.grad}


def relative_error(ours, theirs):
    return float((ours.double() - theirs.double()).norm() / theirs.double().norm())


def errors(result, reference):
    (loss, gradients), (exact_loss, exact) = result, reference
    each = {name: relative_error(gradients[name], exact[name]) for name in exact}
    return {
        "loss": relative_error(loss, exact_loss),
        "tied_weight_gradient": each["wte.weight"],
        "worst_gradient": float(torch.tensor(list(each.values())).max()),  # This max keeps a NaN.
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 model")
    name = parser.parse_args().model
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    tokens, mask = batch["input_ids"], batch["attention_mask"]
    labels = tokens.masked_fill(mask == 0, PADDING)

    # Without dropout, so that all passes compute the same function.
    model = transformers.GPT2LMHeadModel.from_pretrained(name, dtype=torch.float32).eval()
    sharded = sharded_pass(copy.deepcopy(model.transformer), tokens, mask, labels)
    reference = own_pass(copy.deepcopy(model).double(), tokens, mask, labels)
    results = {
        "model": name,
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "loss": float(sharded[0]),
        "gradients": len(reference[1]),
        "errors_with_the_head": errors(sharded, reference),
        "errors_of_the_model_in_float32": errors(own_pass(model, tokens, mask, labels), reference),
    }
    print(json.dumps(results, indent=2))
    if not all(error < ALLOWED for error in results["errors_with_the_head"].values()):
        raise SystemExit(f"the relative error is not below {ALLOWED}")


if __name__ == "__main__":
    main()
