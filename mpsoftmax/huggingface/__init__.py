"""`linear_cross_entropy` in the language models of Hugging Face's transformers."""

from mpsoftmax.huggingface.fuse import fuse_loss

__all__ = ["fuse_loss"]
