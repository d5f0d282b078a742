import codecs
import os
import pickle
import tracemalloc

import numpy as np
import pytest

from mpsoftmax.face.verification.bin_file import read_bin
from mpsoftmax.face.verification.pairs import read_pairs

IMAGES = [bytes([0xFF, 0xD8, index % 7, 0x80]) for index in range(20)]
SAME = [index % 3 == 0 for index in range(10)]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "pairs.bin"


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
@pytest.mark.parametrize(
    ("image", "labels"),
    [
        (bytes, list),
        (bytearray, lambda same: list(np.array(same))),
        (lambda data: np.frombuffer(data, np.uint8).copy(), np.array),
        (lambda data: np.frombuffer(data, np.uint8)[:, None], lambda same: np.where(same, 1, -1)),
    ],
)
def test_every_spelling_gives_the_same_pairs(file, protocol, image, labels):
    file.write_bytes(pickle.dumps((list(map(image, IMAGES)), labels(SAME)), protocol))
    assert read_bin(file) == (IMAGES, SAME)


def test_python_2_strings_and_arrays(file):
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x02\x85cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNK\x00K\x00K\x00tb"
        b"\x89U\x02\x89Ptb"
    )
    file.write_bytes(b"\x80\x02](U\x02\xff\xd8" + array + b"e]\x88a\x86.")
    assert read_bin(file) == ([b"\xff\xd8", b"\x89P"], [True])


def test_a_repeated_image_is_kept_once(file):
    file.write_bytes(pickle.dumps((IMAGES, SAME)))
    pairs = read_pairs(file)
    assert len(pairs.images) == 7
    assert [pairs.images[index] for index in pairs.indices.ravel()] == IMAGES
    assert pairs.same.tolist() == SAME


def test_a_file_cannot_run_code(file, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    file.write_bytes(pickle.dumps(([MakesFolder()], SAME)))
    with pytest.raises(ValueError, match="mkdir, which is refused"):
        read_bin(file)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a whole verification .bin file: it ends too soon"),
        (b"name 1 2", "it is not a pickle"),
        (pickle.dumps((IMAGES, SAME))[:-30], "not a whole verification"),
        (pickle.dumps((IMAGES[:-1], SAME)), "19 images for 10 pairs"),
        (pickle.dumps((IMAGES, [2] * 10)), "label is 2"),
        (pickle.dumps((["face.jpg"] * 20, SAME)), "image is of type str"),
        (pickle.dumps((np.array(IMAGES, object), SAME)), "array of type 'O8'"),
    ],
    ids=["empty", "list", "truncated", "odd", "label", "text", "objects"],
)
def test_a_bad_file_is_named(file, data, message):
    file.write_bytes(data)
    with pytest.raises(ValueError, match=rf"pairs\.bin.*{message}"):
        read_bin(file)


class SameText:
    """Many byte strings that one stored text makes."""

    text = "x" * 10**6

    def __reduce__(self):
        return codecs.encode, (self.text, "latin1")


def holding(images):
    return pickle.dumps((images, [True] * (len(images) // 2)), 4)


TOO_BIG = r"unpacks to 8\.4 GiB, over the limit of 8 GiB"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (holding([np.zeros(10**6, "u1")] * 9000), TOO_BIG),
        (holding([SameText() for _ in range(9000)]), TOO_BIG),
        (pickle.NONE + pickle.LONG_BINPUT + (2**24).to_bytes(4, "little"), "ends too soon"),
    ],
    ids=["one array", "one text", "memo index"],
)
def test_a_small_file_that_asks_for_much_memory_takes_little(file, data, message):
    file.write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            read_bin(file)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()
