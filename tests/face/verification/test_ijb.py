import json
from itertools import combinations

import numpy as np
import pytest
from PIL import Image

from mpsoftmax.cli import main
from mpsoftmax.face.data.align import align
from mpsoftmax.face.verification import metrics
from mpsoftmax.face.verification.ijb_files import read_ijb
from tests.face.verification.graphs import flat_embedding, write_flat_model

TEMPLATE = np.array(
    [
        [38.2946, 51.6963],
        [73.5318, 51.5014],
        [56.0252, 71.7366],
        [41.5493, 92.3655],
        [70.7299, 92.2041],
    ]
)
# Template, media and the detector's score. Templates 5 and 9 are one person, as are 70 and 71.
FACES = [
    (9, 1, 0.9),
    (5, 1, 0.5),
    (9, 2, 0.3),
    (9, 1, 1.0),
    (70, 3, 0.8),
    (71, 4, 0.7),
    (5, 6, 1.0),
]
PAIRS = list(combinations([71, 5, 9, 70], 2))


def crop(number):
    person = np.random.default_rng(FACES[number][0] // 10).integers(0, 128, (112, 112, 3))
    return (person + np.random.default_rng([1, number]).integers(0, 128, person.shape)).astype("u1")


@pytest.fixture
def folder(tmp_path):
    """Each loose crop is an aligned one with a border, turned by a right angle."""
    for name in ("meta", "loose_crop"):
        (tmp_path / name).mkdir()
    tables = {"face_tid_mid": [], "name_5pts_score": []}
    for number, (template, media, score) in enumerate(FACES):
        loose = np.rot90(np.pad(crop(number), ((number, 2), (3, 0), (0, 0))))
        Image.fromarray(loose).save(tmp_path / "loose_crop" / f"{number}.png")
        points = np.stack([TEMPLATE[:, 1] + number, 111 - TEMPLATE[:, 0]], 1)
        tables["face_tid_mid"].append([f"{number}.png", template, media])
        tables["name_5pts_score"].append([f"{number}.png", *points.ravel(), score])
    tables["template_pair_label"] = [[a, b, int(a // 10 == b // 10)] for a, b in PAIRS]
    for name, rows in tables.items():
        text = "".join(" ".join(map(str, row)) + "\n" for row in rows)
        (tmp_path / "meta" / f"ijbb_{name}.txt").write_text(text)
    return tmp_path


def test_the_protocol_matches_a_plain_loop(folder, capsys):
    def unit(template):
        media = {}
        for number, (owner, medium, score) in enumerate(FACES):
            if owner == template:
                media.setdefault(medium, []).append(score * flat_embedding(crop(number)))
        total = sum(np.mean(frames, axis=0) for frames in media.values())
        return total / np.linalg.norm(total)

    model, scores = write_flat_model(folder / "flat.onnx", 112), folder / "scores.npy"
    options = ["--ijb", folder, "--scores", scores, "--far", 0.1, "--batch-size", 3]
    command = ["verify", *map(str, [model, *options])]
    assert main([*command, "--json", "--workers", "1"]) == 0
    np.testing.assert_allclose(np.load(scores), [unit(a) @ unit(b) for a, b in PAIRS], atol=1e-5)
    assert json.loads(capsys.readouterr().out) == {
        "tar_at_far": {"0.1": 1},
        "tar_at_nearest_far": {"0.1": 1},
        "cosine_at_far": {"0.1": None},
        "flipped_cosine_at_far": {"0.1": None},
        "tar_at_cosine": {"0.1": None},
        "too_few_pairs": ["0.1"],
        "pairs": 6,
        "same_pairs": 2,
        "templates": 4,
        "images": 7,
    }
    assert main([*command, "--roc", str(folder / "roc.svg")]) == 0
    assert "1.0000 as InsightFace reports it" in capsys.readouterr().out
    assert (folder / "roc.svg").exists()
    (folder / "loose_crop/3.png").write_text("junk")
    assert main(command) == 1
    assert "3.png: not an image" in capsys.readouterr().err


def test_alignment_is_the_least_squares_similarity():
    generator = np.random.default_rng(0)
    landmarks = TEMPLATE @ [[0.9, 0.3], [-0.3, 0.9]] + 50 + generator.normal(0, 4, (5, 2))
    equations = [row for x, y in landmarks for row in ([x, -y, 1, 0], [y, x, 0, 1])]
    a, b, *shift = np.linalg.lstsq(equations, TEMPLATE.ravel(), rcond=None)[0]
    grid = np.stack(np.meshgrid(np.arange(112), np.arange(112)), -1)
    sources = (grid - shift) @ np.linalg.inv([[a, b], [-b, a]])
    # Each pixel's colour is its own position, so the crop shows where it was sampled.
    image = np.stack([*np.meshgrid(np.arange(256), np.arange(256)), np.zeros((256, 256))], -1)
    assert np.abs(align(image.astype(np.uint8), landmarks)[..., :2] - sources).max() < 0.52


def test_the_border_fades_to_black():
    aligned = align(np.full((100, 100, 3), 200, np.uint8), TEMPLATE - [1.25, 0])
    assert aligned[50, [0, 1, 2, 100, 101, 102], 0].tolist() == [0, 150, 200, 200, 50, 0]
    assert not aligned[100:].any()


def test_insightface_takes_the_nearest_corner_of_the_roc():
    same = np.array([1, 0, 0, 0, 0, 1, 1, 0, 1], bool)
    curve = metrics.roc(np.arange(9), same)
    corners = metrics.roc_corners(*curve, same)
    assert [(5 * far, 4 * tar) for far, tar in zip(*corners)] == [
        (0, 0),
        (0, 1),
        (4, 1),
        (4, 3),
        (5, 3),
        (5, 4),
    ]
    assert metrics.tar_within(*curve, 0.45) == metrics.tar_nearest(*corners, 0.35) == 0.25
    assert metrics.tar_nearest(*corners, 0.45) == 0.75


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("face_tid_mid", lambda lines: lines[1:], "has 7 rows, but .* has 6"),
        ("face_tid_mid", lambda lines: lines[::-1], "different orders"),
        ("face_tid_mid", lambda lines: [*lines, "a.png 1.5 2"], "line 8: expected name template"),
        ("name_5pts_score", lambda lines: ["0.png" + " nan" * 11], "line 1: expected name, five"),
        ("name_5pts_score", lambda lines: ["x" + x for x in lines], r"x0\.png', which does not"),
        ("template_pair_label", lambda lines: [*lines, "5 72 0"], r"pair 7, \[5, 72, 0\], names"),
        ("template_pair_label", lambda lines: ["5 9 2", *lines], "pair 1, .* other than 1 or 0"),
        ("template_pair_label", lambda lines: [*lines, "5 9"], "is not lines of"),
        ("template_pair_label", lambda lines: [], "is not lines of"),
        ("template_pair_label", lambda lines: lines[:1], "needs both"),
    ],
)
def test_a_bad_table_is_named(folder, name, change, message):
    file = folder / "meta" / f"ijbb_{name}.txt"
    file.write_text("\n".join(change(file.read_text().splitlines())))
    with pytest.raises(ValueError, match=message):
        read_ijb(folder)


def test_finding_the_set(folder):
    with pytest.raises(ValueError, match="is not IJB-B or IJB-C"):
        read_ijb(folder / "loose_crop")
    (folder / "meta/ijbc_template_pair_label.txt").touch()
    with pytest.raises(ValueError, match="several sets"):
        read_ijb(folder)
    assert len(read_ijb(folder / "meta/ijbb_template_pair_label.txt").pairs) == 6
