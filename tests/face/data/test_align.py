import numpy as np
import pytest
from PIL import Image

from mpsoftmax.cli import main
from mpsoftmax.face.data import decode_image, open_dataset

TEMPLATE = np.array(
    [[38.29, 51.70], [73.53, 51.50], [56.03, 71.74], [41.55, 92.37], [70.73, 92.20]]
)
SHIFTS = [(0, 0), (30, 5), (12, 31), (3, 20)]
CELEBA = "4\nlefteye_x lefteye_y righteye_x righteye_y nose_x nose_y a_x a_y b_x b_y\n"


@pytest.fixture(autouse=True)
def photographs(tmp_path, monkeypatch):
    """Each pixel's colour is its own position, and each face is twice the crop's size."""
    monkeypatch.chdir(tmp_path)
    image = np.stack([*np.meshgrid(np.arange(256), np.arange(256)), np.zeros((256, 256))], -1)
    for number in range(4):
        (tmp_path / f"p{number // 2}").mkdir(exist_ok=True)
        Image.fromarray(image.astype(np.uint8)).save(f"p{number // 2}/{number}.png")


def write_list(form, top="", order="C", digits=2):
    with open("faces.lst", "w") as file:
        file.write(top)
        for number, shift in enumerate(SHIFTS):
            points = " ".join(f"{x:.{digits}f}" for x in (2 * TEMPLATE + shift).ravel(order))
            print(form.format(f"p{number // 2}/{number}.png", number // 2, points), file=file)


@pytest.mark.parametrize(
    "arguments",
    [
        ("0 {0} {1} 9 8 200 220 {2}", "", "F"),
        ("{0} {1} {2} 0.99",),
        ("{0} {2}", CELEBA, "C", 0),
        ("{0} {2} {1}", "path x1 y1 x2 y2 x3 y3 x4 y4 x5 y5 label\n"),
    ],
)
def test_pack_crops_by_the_landmarks(arguments):
    write_list(*arguments)
    assert "pack --align" in " ".join(open_dataset("faces.lst").notes)
    assert main(["pack", "faces.lst", "packed", "--align"]) == 0
    packed = open_dataset("packed")
    assert packed.labels.tolist() == [0, 0, 1, 1]
    grid = np.stack(np.meshgrid(np.arange(112), np.arange(112)), -1)
    for number, shift in enumerate(SHIFTS):
        sampled = decode_image(packed.images.read(number))[..., :2]
        assert np.abs(sampled - (2 * grid + shift)).mean() < 1  # JPEG's error.


def test_only_a_face_that_is_marked_as_aligned_may_lack_landmarks(capsys):
    write_list("0 {0} {1} 9 8 200 220 {2}", "1 p0/0.png 0\n", "F")
    assert decode_image(open_dataset("faces.lst", align=True).images.read(0)).shape[0] == 256
    for form, top, message in [
        ("0 {0} {1} 9 8 200 220 {2}", "0 p0/0.png 0\n", "line 1: '0, p0/0.png, 0' lacks five"),
        ("{0} {1} 5 9 2 7 7 1 3 8 4 6", "", "needs five landmarks"),
    ]:
        write_list(form, top)
        assert main(["pack", "faces.lst", "packed", "--align"]) == 1
        assert message in capsys.readouterr().err
