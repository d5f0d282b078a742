"""Tiny random models. Importing transformers is slow, so only the tests that run do it."""

import copy

import torch

from tests.torch.harness import DEVICE

WORDS = 67
SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    # Large logits, so that a scale or a cap matters.
    "initializer_range": 0.5,
}
LLAMA_LIKE = {"intermediate_size": 32, "num_key_value_heads": 1}
FAMILIES = {
    "llama": LLAMA_LIKE,
    "qwen2": LLAMA_LIKE | {"tie_word_embeddings": True},
    "qwen3": LLAMA_LIKE,
    "mistral": LLAMA_LIKE,
    "gemma2": LLAMA_LIKE | {"head_dim": 16, "final_logit_softcapping": 3.0},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "mixtral": LLAMA_LIKE | {"output_router_logits": True, "router_aux_loss_coef": 0.5},
    "granite": LLAMA_LIKE | {"logits_scaling": 4.0},
    "cohere": LLAMA_LIKE | {"logit_scale": 0.25},
    "phi": LLAMA_LIKE,
}


def tiny_model(family="llama"):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = AutoModelForCausalLM.from_config(config)
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias)
    return model.to(DEVICE)


def fuse_loss(model, **options):
    from mpsoftmax.huggingface import fuse_loss

    return fuse_loss(model, **options)


def stock_and_fused(family="llama"):
    stock = tiny_model(family)
    return stock, fuse_loss(copy.deepcopy(stock))


def batch(rows=3, seed=0):
    """The first row is padded, and each starts with a prompt that has no loss."""
    tokens = torch.randint(3, WORDS, (rows, 9), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(tokens)
    mask[0, 6:] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    labels[:, :2] = -100
    arrays = {"input_ids": tokens, "attention_mask": mask, "labels": labels}
    return {name: array.to(DEVICE) for name, array in arrays.items()}


def gradients(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: g.full_tensor() if hasattr(g, "placements") else g for name, g in found.items()}


def assert_same_gradients(stock, fused, tolerance=1e-4):
    expected, found = gradients(stock), gradients(fused)
    assert expected and list(found) == list(expected)
    for name, gradient in expected.items():
        # A key's bias has no gradient but for rounding.
        assert (found[name] - gradient).norm() <= tolerance * gradient.norm() + 1e-7, name


def assert_same_step(stock, fused, tolerance=1e-4, **arguments):
    """Returns the fused model's output."""
    expected, found = (model(**batch() | arguments) for model in (stock, fused))
    torch.testing.assert_close(found.loss, expected.loss, rtol=tolerance / 10, atol=0)
    expected.loss.backward(), found.loss.backward()
    assert_same_gradients(stock, fused, tolerance)
    return found
