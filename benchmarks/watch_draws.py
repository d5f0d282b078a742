"""Which classes a step drew, so that its gradient can be checked as strictly as an exact one."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from mpsoftmax.core.sharded_call import ShardedCall


@contextmanager
def watching_draws() -> Iterator[list]:
    """The list gets the (B, k) classes of each call that draws, for a head of one shard."""
    found, scan = [], ShardedCall.scan

    def watched(call: ShardedCall) -> object:
        reports = scan(call)
        found.extend(f.draws.rows for f in call.forwards if f.draws is not None)
        return reports

    with mock.patch.object(ShardedCall, "scan", watched):
        yield found
