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


def other_model(family):
    """A masked or a sequence-to-sequence model, whose biases are not zero."""
    import transformers

    torch.manual_seed(0)
    if family == "bart":
        sizes = {"decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "init_std": 0.2}
        model = transformers.BartForConditionalGeneration(transformers.BartConfig(**SIZES, **sizes))
        model.final_logits_bias.normal_()
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("k_proj.bias" not in name)  # Its gradient is only rounding.
    else:
        sizes = {"embedding_size": 16, "intra_bottleneck_size": 16, "initializer_range": 0.2}
        model = transformers.MobileBertForMaskedLM(transformers.MobileBertConfig(**SIZES | sizes))
        torch.nn.init.normal_(model.get_output_embeddings().bias)
    return model.to(DEVICE).eval()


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


def smoothed_loss(model, num_items_in_batch=20, **arguments):
    """As `Trainer` computes it with a `label_smoothing_factor`."""
    from transformers.trainer_pt_utils import LabelSmoother

    inputs = batch() | arguments
    labels = inputs.pop("labels")
    if num_items_in_batch is not None:
        inputs["num_items_in_batch"] = num_items_in_batch
    return LabelSmoother(0.2)(model(**inputs), labels, shift_labels=True)


def assert_same_loss(stock, fused, loss_of, tolerance=1e-4):
    expected, found = loss_of(stock), loss_of(fused)
    torch.testing.assert_close(found, expected, rtol=tolerance / 10, atol=0)
    expected.backward(), found.backward()
    assert_same_gradients(stock, fused, tolerance)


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
