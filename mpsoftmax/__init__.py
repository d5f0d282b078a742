"""A sharded softmax head for classifiers whose last layer is too big for one device."""

__version__ = "0.1.0"
