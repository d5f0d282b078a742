import copy
import inspect
import pickle

import pytest
import torch
from torch.nn import functional

from tests.huggingface.models import (
    FAMILIES,
    WORDS,
    assert_same_step,
    batch,
    fuse_loss,
    other_model,
    stock_and_fused,
    tiny_model,
)
from tests.torch.harness import DEVICE

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_and_gradients_are_the_models_own(family):
    output = assert_same_step(*stock_and_fused(family))
    assert output.logits is None and "logits" not in output


@pytest.mark.parametrize("family", ["bart", "mobilebert"])
def test_a_bias_after_the_layer_and_a_weight_in_two_parts(family):
    stock = other_model(family)
    assert assert_same_step(stock, fuse_loss(copy.deepcopy(stock))).logits is None


def test_a_model_that_goes_around_its_output_layer_says_so_once():
    _, fused = stock_and_fused()
    fused.unused = torch.nn.Linear(32, WORDS)
    fused.get_output_embeddings = lambda: fused.unused
    with pytest.warns(UserWarning, match="fuse_loss.*does not call its output layer") as seen:
        assert all(fused(**batch()).logits is not None for _ in range(2))
    assert len(seen) == 1


def test_no_array_has_a_logit_for_each_token(monkeypatch):
    monkeypatch.setattr("mpsoftmax.torch.linear_loss.chunks.rows_per_chunk", lambda *_: 8)

    def largest_with_the_vocabulary(model):
        with torch.profiler.profile(record_shapes=True) as profile:
            model(**batch(rows=12)).loss.backward()
        shapes = [s for event in profile.events() for s in event.input_shapes if WORDS in s]
        return max(torch.Size(shape).numel() for shape in shapes) // WORDS

    # The fused model's largest is its weight.
    assert [largest_with_the_vocabulary(model) for model in stock_and_fused()] == [12 * 9, 32]


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_items_in_batch": torch.tensor(100)},
        {"shift_labels": batch(seed=1)["labels"], "num_items_in_batch": 7},
        {"shift_labels": batch()["labels"][:, -4:].contiguous(), "logits_to_keep": 4},
        {"labels": batch()["input_ids"] % 5, "ignore_index": 3},
    ],
    ids=lambda arguments: "-".join(arguments),
)
def test_the_losss_arguments_are_honoured(arguments):
    assert_same_step(*stock_and_fused(), **arguments)


def test_autocast_and_gradient_checkpointing():
    models = stock_and_fused("gemma2")
    for model in models:
        model.gradient_checkpointing_enable()
        model.forward = torch.autocast(DEVICE.type, torch.bfloat16)(model.forward)
    assert_same_step(*models, tolerance=5e-2)


def test_calls_without_labels_and_evaluation_are_unchanged():
    stock, fused = stock_and_fused("gpt2")
    tokens = batch()["input_ids"]
    assert inspect.signature(fused.forward) == inspect.signature(stock.forward)
    with pytest.warns(UserWarning, match="fuse_loss.*trained by a call without labels"):
        assert torch.equal(fused(tokens).logits, stock(tokens).logits)
    assert torch.equal(*(m.eval().generate(tokens, max_new_tokens=4) for m in (stock, fused)))
    with torch.no_grad():
        assert torch.equal(fused(**batch()).logits, stock(**batch()).logits)
        output = fuse_loss(fused, keep_eval_logits=False)(**batch())
        assert output.logits is None
        torch.testing.assert_close(output.loss, stock(**batch()).loss)


def test_labels_by_position_and_a_tuple_for_output():
    stock, fused = stock_and_fused()
    arguments = inspect.signature(stock.forward).bind(**batch())
    arguments.apply_defaults()
    loss, logits, *_ = fused(*arguments.args, return_dict=False)
    assert logits is None
    torch.testing.assert_close(loss, stock(**batch()).loss)


def test_the_output_layer_may_be_replaced_and_the_model_copied():
    models = [copy.deepcopy(model) for model in stock_and_fused("qwen2")]
    for model in models:
        torch.manual_seed(1)
        model.resize_token_embeddings(WORDS + 5, mean_resizing=False)
        model.tie_weights()
    assert assert_same_step(*models, labels=batch()["input_ids"] + 5).logits is None


def test_a_pickled_model_can_be_fused_again():
    stock, fused = stock_and_fused()
    assert assert_same_step(stock, fuse_loss(pickle.loads(pickle.dumps(fused)))).logits is None


@pytest.mark.parametrize("fused_first", [True, False])
@pytest.mark.parametrize("saved", [None, ["lm_head"]], ids=["frozen", "saved"])
def test_lora(saved, fused_first):
    stock = with_lora(tiny_model(), modules_to_save=saved)
    if fused_first:
        fused = with_lora(fuse_loss(tiny_model()), modules_to_save=saved)
    else:
        fused = fuse_loss(copy.deepcopy(stock))
    assert assert_same_step(stock, fused).logits is None


def with_lora(model, targets=("q_proj", "v_proj"), **options):
    from peft import LoraConfig, get_peft_model

    options |= {"target_modules": list(targets), "init_lora_weights": False}
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **options))


def test_lora_on_the_output_layer_is_right_and_says_that_it_is_not_fused():
    stock = with_lora(tiny_model(), ["lm_head"])
    with pytest.warns(UserWarning, match="not fused.*lora"):
        assert_same_step(stock, fuse_loss(copy.deepcopy(stock)))


def test_weights_that_accelerate_has_offloaded():
    from accelerate import cpu_offload

    stock = tiny_model()
    fused = fuse_loss(cpu_offload(copy.deepcopy(stock), DEVICE))
    with torch.no_grad():
        output = fused(**batch())
    assert output.logits is None and fused.lm_head.weight.is_meta
    torch.testing.assert_close(output.loss, stock(**batch()).loss)


def test_a_compiled_model_is_compiled_once():
    stock, fused = stock_and_fused("gemma2")
    fused.compile(backend="eager")
    assert assert_same_step(stock, fused).logits is None
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(stock, fused)


def with_own_loss(change):
    """A stock and a fused model that shift their own labels, after `change` to the logits."""

    def loss(logits, labels, vocab_size, **_):
        logits = change(logits)[..., :-1, :].contiguous()
        rows = logits.view(-1, logits.size(-1))
        return functional.cross_entropy(rows, labels[:, 1:].flatten())

    models = stock_and_fused("phi")
    for model in models:
        model.loss_function = loss
    return models


def test_a_scale_and_a_bias_inside_a_cap_and_a_scale_outside():
    bias = torch.linspace(-2, 2, WORDS, device=DEVICE)
    assert_same_step(*with_own_loss(lambda z: 0.5 * functional.tanh((z * 3 + bias) / 7) * 9))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda z: z + 1, "an addition"),
        (lambda z: z.tanh() + torch.ones(WORDS), "an addition"),
        (lambda z: z.clamp(-1, 1), "Tensor.clamp"),
        (lambda z: torch.sigmoid(z), "sigmoid"),
        (lambda z: z * torch.ones(WORDS), "a factor that is not a positive number"),
        (lambda z: z.tanh().tanh(), "a second tanh"),
        (lambda z: z[..., :50], "a choice of classes"),
        (lambda z: z[:, :, :50], "a choice of classes"),
        (lambda z: z.view(-1, WORDS, 9), "a change of shape"),
    ],
)
def test_any_other_step_is_refused_by_name(change, named):
    _, fused = with_own_loss(change)
    with pytest.raises(ValueError, match=f"cannot be fused, since it applies {named}"):
        fused(**batch())
    assert fused.eval()(batch()["input_ids"]).logits.shape == (3, 9, WORDS)


@pytest.mark.parametrize("change", [torch.mul, torch.Tensor.mul_])
def test_a_hook_that_changes_the_logits_is_refused(change):
    _, fused = stock_and_fused()
    fused.lm_head.register_forward_hook(lambda layer, inputs, logits: change(logits, 2))
    with pytest.raises(ValueError, match="a hook or a wrapper"):
        fused(**batch())


def test_a_model_without_an_output_layer_is_refused():
    for model in (tiny_model().model, torch.nn.Linear(2, 2), "gpt2"):
        with pytest.raises(TypeError, match=f"not a {type(model).__name__}"):
            fuse_loss(model)
