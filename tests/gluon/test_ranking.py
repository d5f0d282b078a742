import numpy as np
import pytest

from tests.gluon.harness import ENGINES, cpus, joined, make_head, mx, split
from tests.ranking import RANKED, ranked


def check_ranking(ctx, classes, options, sizes=None, **more):
    case = ranked(12, classes, **options)
    head = make_head(case.problem, ctx, **options, **more)
    xs, ys, exclude = (split(a, ctx, sizes) for a in (*case.problem[:2], case.exclude))
    ranks = head.label_rank(xs, ys, exclude)
    assert [(part.context, part.dtype) for part in ranks] == [(c, np.int64) for c in ctx]
    np.testing.assert_array_equal(joined(ranks), case.ranks)
    np.testing.assert_array_equal(joined(head.label_rank(xs, ys)), case.ranks_among_all)
    for k in (3, classes):
        case.check_best(*map(joined, head.predict(xs, k, exclude)))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", RANKED)
def test_ranks_and_best_classes_are_the_dense_ones(name, engine, short_blocks):
    check_ranking(cpus(3), 29, RANKED[name], engine=engine)


@pytest.mark.parametrize(("shards", "classes"), [(1, 3), (2, 300), (8, 9)])
def test_other_sizes(shards, classes):
    check_ranking(cpus(shards), classes, {})


def test_a_context_without_rows():
    with mx.np_shape(True):
        check_ranking(cpus(3), 29, {}, sizes=[5, 0, 7])


def test_bare_arrays_with_more_axes_and_numpy_classes():
    case = ranked(12, 29)
    head, x = make_head(case.problem, cpus(1)), mx.nd.array(case.problem.x.reshape(3, 4, 16))
    labels, exclude = case.problem.y.reshape(3, 4), case.exclude.reshape(3, 4, -1)
    assert (
        head.label_rank(x, labels, exclude).asnumpy().tolist() == case.ranks.reshape(3, 4).tolist()
    )
    with pytest.raises(ValueError, match="exclude has 29 in row 0"):
        head.predict(x, exclude=np.full((3, 4, 1), 29))
