"""Trunks as a Gluon user would write them."""

from mpsoftmax.gluon.compat import mx

nn = mx.gluon.nn


def network(embedding_size, dropout=0.2):
    """Its first layer comes trained and frozen, and one layer is never used."""
    first = nn.Conv2D(4, 3, 2, in_channels=3)
    first.initialize(mx.init.Uniform(0.5))
    first.bias.set_data(mx.nd.array([1, -1, 0.5, 0]))
    first.bias.grad_req = "null"
    block = nn.HybridSequential()
    block.add(first, nn.BatchNorm(), nn.PReLU(in_channels=4), nn.Dropout(dropout))
    block.add(nn.Dense(embedding_size), nn.PReLU(), nn.BatchNorm(scale=False))
    block.params.get("unused")
    return block


class _Eager(mx.gluon.HybridBlock):
    def hybrid_forward(self, ops, x):
        return x.reshape(x.shape[0], -1)


def eager(embedding_size):
    return _Eager()
