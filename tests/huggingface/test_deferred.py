"""The logits that `Trainer` gets, whose calls have `num_items_in_batch`."""

import copy

import pytest
import torch
from torch.nn import functional

from tests.huggingface.models import (
    WORDS,
    assert_same_loss,
    assert_same_step,
    batch,
    fuse_loss,
    other_model,
    smoothed_loss,
    stock_and_fused,
)
from tests.huggingface.test_fuse import with_lora, with_own_loss

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:fuse_loss")]


def logits_of(model):
    return model(batch()["input_ids"], num_items_in_batch=20).logits


@pytest.mark.parametrize("family", ["qwen2", "gemma2", "granite", "phi", "bart", "mobilebert"])
def test_label_smoothing(family):
    stock = other_model(family) if family in ("bart", "mobilebert") else stock_and_fused(family)[0]
    assert_same_loss(stock, fuse_loss(copy.deepcopy(stock)), smoothed_loss)


@pytest.mark.parametrize("loss", [smoothed_loss, lambda model: model(**batch()).loss])
def test_gradient_samples_can_change_between_steps(loss):
    torch.manual_seed(0)
    stock, fused = stock_and_fused()
    with pytest.raises(ValueError, match="gradient_samples must be"):
        fuse_loss(fused, gradient_samples=0)
    fuse_loss(torch.nn.Sequential(fused), gradient_samples=1)
    for model in (stock, fused):
        loss(model).backward()
    exact, drawn = stock.lm_head.weight.grad, fused.lm_head.weight.grad
    assert (drawn - exact).norm() > 0.1 * exact.norm()
    for fused.gradient_samples, tolerance in ((1024, 1e-2), (None, 1e-4)):
        stock.zero_grad(), fused.zero_grad()
        assert_same_loss(stock, fused, loss, tolerance)


def test_eval_mode_draws_nothing():
    stock, fused = stock_and_fused()
    fuse_loss(fused, keep_eval_logits=False, gradient_samples=1)
    assert_same_loss(stock.eval(), fused.eval(), lambda model: model(**batch()).loss)


def test_label_smoothing_with_a_frozen_layer_in_a_compiled_model():
    stock = with_lora(stock_and_fused()[0])
    fused = fuse_loss(copy.deepcopy(stock))
    fused.compile(backend="eager")
    assert_same_loss(stock, fused, smoothed_loss)


def test_no_array_has_a_logit_for_each_token(monkeypatch):
    monkeypatch.setattr("mpsoftmax.torch.linear_loss.chunks.rows_per_chunk", lambda *_: 8)

    def largest_allocation(model):
        model.resize_token_embeddings(4000, mean_resizing=False)
        with torch.profiler.profile(profile_memory=True) as profile:
            smoothed_loss(model, **batch(rows=12)).backward()
            with torch.no_grad():
                model.eval()(**batch(rows=12), num_items_in_batch=20)
        sizes = [(e.self_cpu_memory_usage, e.self_device_memory_usage) for e in profile.events()]
        return max(map(max, sizes)) // (4 * 4000)

    # The fused model's largest is its weight.
    assert [largest_allocation(model) for model in stock_and_fused()] == [12 * 9, 32]


def test_a_model_that_declines_the_trainers_argument():
    stock, fused = stock_and_fused()
    fused.accepts_loss_kwargs, shapes = False, []
    fused.lm_head.register_forward_hook(lambda layer, inputs, out: shapes.append(out.shape[-1:]))
    assert_same_loss(stock, fused, lambda model: smoothed_loss(model, num_items_in_batch=None))
    with torch.no_grad():
        torch.testing.assert_close(fused.eval()(**batch()).loss, stock(**batch()).loss)
    assert shapes and (WORDS,) not in shapes


def test_a_users_cross_entropy_is_fused():
    def loss(model):
        rows = logits_of(model)[:, :-1].float().contiguous().view(-1, WORDS)
        return functional.cross_entropy(rows, batch()["labels"][:, 1:].flatten(), reduction="sum")

    assert_same_loss(*stock_and_fused("phi"), loss)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return z.square()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


def write_through_a_view(z):
    view, earlier = z[:, 1:], functional.log_softmax(z, -1)
    view /= 2
    return z.square() + earlier


@pytest.mark.parametrize(
    "use",
    [
        lambda z: torch.cat([z, z[:1]]).logsumexp(-1),
        lambda z: z[z > 0],
        lambda z: Square.apply(z[:, 1:]),
        write_through_a_view,
        lambda z: torch.compile(lambda z: z.square() + z.sin(), backend="eager")(z),
    ],
)
def test_any_other_use_gets_the_logits_and_a_warning(use):
    with pytest.warns(UserWarning, match="fuse_loss.*reads the logits"):
        assert_same_loss(*stock_and_fused("gemma2"), lambda model: use(logits_of(model)).mean())


def test_logits_are_those_of_the_weights_at_the_call():
    stock, fused = stock_and_fused("phi")
    with torch.no_grad():
        logits = logits_of(fused.eval())
        fused.lm_head.weight.zero_(), fused.lm_head.bias.zero_()
        torch.testing.assert_close(logits.cpu().numpy(), logits_of(stock).cpu().numpy())


def test_a_model_that_cannot_be_fused_is_still_evaluated():
    stock, fused = with_own_loss(torch.sigmoid)
    with torch.no_grad(), pytest.warns(UserWarning, match="fuse_loss.*sigmoid"):
        losses = [model.eval()(**batch(), num_items_in_batch=20).loss for model in (stock, fused)]
    assert losses[0] == losses[1]


def test_trls_trainers_can_read_the_logits():
    stock, fused = stock_and_fused()
    fused.add_model_tags(["trl", "sft"])
    output = assert_same_step(stock, fused)
    with torch.no_grad(), pytest.warns(UserWarning, match="fuse_loss.*reads the logits"):
        torch.testing.assert_close(output.logits[:, :-1], stock(**batch()).logits[:, :-1])
