"""An input embedding that shares the head's weights."""

from __future__ import annotations

from typing import Any

from mpsoftmax.core.checks import Classes
from mpsoftmax.core.lookup import check_tied, checked_padding, look_up
from mpsoftmax.core.passes import LookupPass
from mpsoftmax.core.team import raise_on_all_ranks
from mpsoftmax.gluon import attach, inputs
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.head import ShardedSoftmaxHead
from mpsoftmax.gluon.recording import RecordedCall


class ShardedEmbedding(mx.gluon.Block):
    """Looks (...) tokens up in `head`'s shards and returns float32 (..., D), an array per context.

    It has no parameters of its own: initialize, save and train the head. Looking up
    `padding_idx` gives its row no gradient.
    """

    def __init__(
        self, head: ShardedSoftmaxHead, prefix: str | None = None, *, padding_idx: int | None = None
    ) -> None:
        super().__init__(prefix=prefix)
        if not isinstance(head, ShardedSoftmaxHead):
            raise TypeError(f"head must be a ShardedSoftmaxHead, not a {type(head).__name__}")
        check_tied(head._options)
        self._store, self.padding_idx = head._store, checked_padding(padding_idx, head._options)

    def forward(self, tokens: Any) -> Any:
        store, options = self._store, self._store.options
        team = store.processes.named("the embedding's call")
        parts = raise_on_all_ranks(
            team, lambda: inputs.per_device("tokens", tokens, store.contexts)
        )
        with mx.autograd.pause():
            classes = Classes(options.num_classes, noun="token")
            mine = raise_on_all_ranks(team, lambda: inputs.host_classes(parts, classes))
        everyone, exchange = store.whole_batch(mine, parts, team)
        learning = mx.autograd.is_recording() and store.grad_req() != "null"
        vectors: list[Any] = []
        if learning:
            store.begin_call()
        if len(everyone):
            sizes, shards = [(p.size, p.context) for p in parts if p.size], store.shards()
            with mx.autograd.pause():
                indices = [shard.ops.index(everyone) for shard in shards]
                found, rows = look_up(shards, exchange, indices, self.padding_idx)
            if learning:
                call = RecordedCall(lambda n, u: LookupPass(rows[n], u), (options.width,), exchange)
                vectors = store.recorder.record(call, store.grad_req(), sizes)
            else:
                vectors = [mx.nd.empty((size, options.width), ctx) for size, ctx in sizes]
            with mx.autograd.pause():
                store.write((found, vectors))
        outputs = attach.shaped(vectors, [((*p.shape, options.width), p.context) for p in parts])
        return outputs if isinstance(tokens, list | tuple) else outputs[0]
