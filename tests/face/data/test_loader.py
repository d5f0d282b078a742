import numpy as np
import pytest

from mpsoftmax.face.data import Loader, from_arrays, loader, open_dataset
from tests.face.data.samples import (
    PATHS,
    encode,
    face,
    flat_records,
    mirror_or_not,
    to_float,
    write_rec,
)


def numbered(count):
    """Image n has label n."""
    return from_arrays([face(number) for number in range(count)], np.arange(count))


def labels_of(source, start, stop):
    return [batch.labels.tolist() for batch in source.batches(start, stop)]


def as_lists(batches):
    return [(images.tolist(), labels.tolist()) for images, labels in batches]


@pytest.mark.parametrize(("count", "world_size", "steps"), [(24, 3, 2), (25, 3, 3), (3, 8, 1)])
def test_each_image_goes_to_one_rank_each_epoch(count, world_size, steps):
    ranks = [
        Loader(numbered(count), 4, 8, rank=rank, world_size=world_size)
        for rank in range(world_size)
    ]
    assert {rank.steps_per_epoch for rank in ranks} == {steps}
    for start in (0, steps):
        batches = [batch for rank in ranks for batch in rank.batches(start, start + steps)]
        assert len(batches) == steps * world_size
        assert sorted(np.concatenate([labels for _, labels in batches])) == list(range(count))
        for images, labels in batches:
            assert (images.dtype, labels.dtype) == (np.uint8, np.int64)
            assert images.tolist() == [face(label).tolist() for label in labels]


def test_drop_last_gives_full_batches():
    source = Loader(numbered(11), 4, 8, drop_last=True)
    assert source.steps_per_epoch == 2
    assert [len(labels) for labels in labels_of(source, 0, 5)] == [4] * 5


def test_the_order_depends_on_seed_and_epoch():
    def order(seed, epoch):
        return tuple(labels_of(Loader(numbered(20), 20, 8, seed=seed), epoch, epoch + 1)[0])

    assert order(1, 0) == order(1, 0)
    assert len({order(seed, epoch) for seed in (0, 1, 2**40) for epoch in (0, 1)}) == 6


def test_the_order_is_the_one_that_stored_runs_resume_into():
    assert labels_of(Loader(numbered(6), 6, 8, seed=7), 0, 2) == [
        [1, 3, 5, 4, 2, 0],
        [1, 5, 3, 0, 4, 2],
    ]


def test_a_global_batch_is_the_same_on_any_number_of_ranks():
    options = {"size": 8, "seed": 3, "augment": mirror_or_not}
    whole = Loader(numbered(29), 12, **options).batches(0, 7)
    ranks = [Loader(numbered(29), 4, rank=rank, world_size=3, **options) for rank in range(3)]
    for batch, *parts in zip(whole, *(rank.batches(0, 7) for rank in ranks), strict=True):
        np.testing.assert_array_equal(batch.images, np.concatenate([x.images for x in parts]))


def test_starting_late_continues_the_same_run():
    source = Loader(numbered(10), 4, 8, augment=mirror_or_not)
    assert as_lists(source.batches(4, 9)) == as_lists(source.batches(0, 9))[4:]


def test_augmentation_differs_between_images_and_epochs():
    source = Loader(numbered(40), 40, 8, augment=mirror_or_not)
    first, second = (
        {label for image, label in zip(*batch, strict=True) if (image != face(label)).any()}
        for batch in source.batches(0, 2)
    )
    assert 10 < len(first) < 30
    assert first != second


def test_augmentation_must_return_bytes():
    with pytest.raises(TypeError, match="float64"):
        next(Loader(numbered(4), 4, 8, augment=to_float).batches(0, 1))


@pytest.mark.parametrize(("kind", "workers", "prefetch"), [(0, 1, 1), (1, 3, 2), (2, 2, 3)])
def test_workers_change_nothing(people, tmp_path, kind, workers, prefetch):
    (people / PATHS[1]).write_bytes(b"")
    dataset = [
        lambda: numbered(7),
        lambda: open_dataset(people),
        lambda: open_dataset(write_rec(tmp_path, flat_records())),
    ][kind]()
    options = {"batch_size": 2, "size": (6, 4), "augment": mirror_or_not, "prefetch": prefetch}
    # All are kept before any is compared, so a batch that shared a worker's buffer would differ.
    kept = list(Loader(dataset, workers=workers, **options).batches(1, 20))
    assert as_lists(kept) == as_lists(Loader(dataset, **options).batches(1, 20))


def test_damaged_images_are_skipped_counted_and_named_once(people, caplog):
    dataset = open_dataset(people)
    (people / PATHS[0]).write_bytes(encode(face(0))[:60])
    (people / PATHS[3]).unlink()
    source = Loader(dataset, 6, 8, max_damaged=0.3)
    for images, labels in source.batches(0, 3):
        found = sorted(zip(labels.tolist(), images.tolist(), strict=True))
        assert found == sorted((y, face(n).tolist()) for n, y in [(1, 0), (2, 1), (4, 2), (5, 2)])
    assert set(source.damaged) == {str(people / PATHS[0]), str(people / PATHS[3])}
    assert caplog.text.count("skipping") == 2
    assert f"{PATHS[3]}: No such file" in caplog.text
    with pytest.raises(ValueError, match=r"2 of the 6 images .* the 5% allowed; the last is .*png"):
        list(Loader(dataset, 6, 8).batches(0, 1))


def test_a_ruined_data_set_stops_early(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "DAMAGE_WINDOW", 100)
    dataset = open_dataset(write_rec(tmp_path, [(key, 0, b"junk") for key in range(1000)]))
    with pytest.raises(ValueError, match=r"^6 of the 6 images .* record \d+ at byte \d+"):
        list(Loader(dataset, 2, 8).batches(0, 500))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1, got 0"),
        ({"workers": -1}, "workers must be at least 0, got -1"),
        ({"size": (8, 0)}, r"positive, got \(8, 0\)"),
        ({"rank": 2, "world_size": 2}, "rank 2 is not among 2"),
        ({"max_damaged": 5}, "from 0 to 1, got 5"),
        ({"batch_size": 5, "drop_last": True}, "4 images do not fill a batch of 5"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Loader(numbered(4), **{"batch_size": 2, "size": 8, **options})
