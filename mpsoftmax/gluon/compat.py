"""Imports MXNet."""

import mxnet as mx

__all__ = ["mx"]
