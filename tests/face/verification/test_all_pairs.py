import json

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from mpsoftmax.cli import main
from mpsoftmax.face.trunks.store import save_model
from mpsoftmax.face.verification import all_pairs
from mpsoftmax.face.verification.batches import normalised
from mpsoftmax.face.verification.pairs import read_pairs
from tests.face.trunks.samples import trained_looking


@pytest.mark.parametrize(("elements", "sorted_whole"), [(1 << 24, 2048), (1000, 0), (1, 0)])
def test_the_scores_are_those_of_the_whole_matrix(monkeypatch, elements, sorted_whole):
    monkeypatch.setattr(all_pairs, "_BLOCK_ELEMENTS", elements)
    monkeypatch.setattr(all_pairs, "_SORTED_WHOLE", sorted_whole)
    monkeypatch.setattr(all_pairs, "_RANK_BINS", 64)
    generator = np.random.default_rng(0)
    labels = generator.integers(0, 25, 61)
    views = normalised(generator.normal(size=(25, 8))[labels] + generator.normal(size=(2, 61, 8)))
    summary = all_pairs.score_all_pairs(views.astype(np.float32), labels).summary(
        [0.1, 0.001, 1e-4]
    )

    cosines, same = views @ views.swapaxes(1, 2), labels == labels[:, None]
    orders = [[x for x in np.argsort(-row) if x != image] for image, row in enumerate(cosines[0])]
    ranks = [np.flatnonzero(same[image, order]) + 1 for image, order in enumerate(orders)]
    ranks = [found for found in ranks if len(found)]
    assert summary["rank1"] == np.mean([found[0] == 1 for found in ranks])
    precisions = [np.mean(np.arange(1, len(found) + 1) / found) for found in ranks]
    assert summary["map"] == pytest.approx(np.mean(precisions), rel=1e-12)

    upper = np.triu(np.ones_like(same), 1)
    mates, strangers = cosines[:, upper & same], np.sort(cosines[:, upper & ~same])[:, ::-1]
    assert (summary["pairs"], summary["same_pairs"]) == (1830, mates.shape[1])
    best = max(np.mean(mates[0] >= x) + np.mean(strangers[0] < x) for x in mates[0]) / 2
    assert summary["accuracy"] == pytest.approx(best, rel=1e-12)
    for far in ("0.1", "0.001"):
        allowed = int(float(far) * strangers.shape[1])
        assert summary["tar_at_far"][far] == np.mean(mates[0] > strangers[0, allowed])
        assert summary["tar_at_cosine"][far] == np.mean(mates[1] >= summary["cosine_at_far"][far])
        for view, key in enumerate(["flipped_cosine_at_far", "cosine_at_far"]):
            assert np.sum(strangers[view] >= summary[key][far]) == allowed
    assert summary["cosine_at_far"]["0.0001"] is None
    assert summary["too_few_pairs"] == ["0.001", "0.0001"]


@pytest.fixture
def labelled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, generator = trained_looking(), np.random.default_rng(0)
    save_model(model, "run/best")
    images = generator.integers(0, 256, (24, *model.spec.image_size, 3), np.uint8)
    for number, image in enumerate(images):
        (tmp_path / f"data/p{number // 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"data/p{number // 3}/{number % 3}.png")
    return images


def scores(command, capsys):
    capsys.readouterr()
    assert main(f"verify {command} --data data --far 0.1 --json".split()) == 0
    return json.loads(capsys.readouterr().out)


def test_the_cosine_holds_for_the_exported_file(labelled, capsys):
    assert main(["export", "run", "--output", "a.onnx"]) == 0
    pixels = (labelled.transpose(0, 3, 1, 2) / 127.5 - 1).astype(np.float32)
    units = normalised(onnxruntime.InferenceSession("a.onnx").run(None, {"input": pixels})[0])
    first, second = np.triu_indices(24, 1)
    strangers = (units @ units.T)[first, second][first // 3 != second // 3]
    for model in ("run --roc roc.png", "a.onnx"):
        assert np.sum(strangers >= scores(model, capsys)["cosine_at_far"]["0.1"]) == 25


@pytest.mark.parametrize("file", ["a.onnx", "a-symbol.json"])
def test_an_export_remembers_that_it_takes_no_mirror_images(labelled, capsys, file):
    assert main(["export", "run", "--output", file, "--no-flip"]) == 0
    plain, flipped = (scores(f"run {flag}", capsys)["map"] for flag in ("--no-flip", ""))
    assert scores(file, capsys)["map"] == pytest.approx(plain) != flipped
    assert scores(f"{file} --flip", capsys)["map"] == pytest.approx(flipped)


def test_too_few_pairs_or_people_are_reported(labelled, capsys):
    assert main(["verify", "run", "--data", "data"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "too few" not in lines[-3] and lines[-2].startswith("  at FAR 0.01: about 0.")
    assert lines[-1] == "  at FAR 0.001: too few pairs of two people, of which it needs 10,000"
    with open("one.csv", "w") as file:
        file.write("path,label\ndata/p0/0.png,a\ndata/p1/0.png,b\n")
    assert main(["verify", "run", "--data", "one.csv"]) == 1
    assert "one with two images" in capsys.readouterr().err


@pytest.mark.parametrize(("start", "images"), [("Pair", "Data/Images"), ("image", "aligned")])
def test_cfp(tmp_path, start, images):
    def write(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    for pose in "FP":
        lines = [f"{number} ../Data/Images/{number}/{pose}.jpg\r\n" for number in range(1, 12)]
        write(f"Protocol/{start}_list_{pose}.txt", "".join(lines))
        for number in range(1, 12):
            write(f"{images}/{number}/{pose}.jpg")
            write(f"Protocol/Split/F{pose}/{number:02}/same.txt", f"{number},{number}\n")
            write(f"Protocol/Split/F{pose}/{number:02}/diff.txt", f"{number},{number + 1}\n")
    folder = tmp_path / images if images == "aligned" else None
    for pose in "FP":
        pairs = read_pairs(tmp_path / f"Protocol/Split/F{pose}", folder)
        assert pairs.same.tolist() == [True, False] * 10
        last = ["/".join(pairs.names[index].split("/")[-2:]) for index in pairs.indices[-1]]
        assert last == ["10/F.jpg", f"11/{pose}.jpg"]
    write("Protocol/Split/FP/03/diff.txt", "1,2\n1,99\n")
    with pytest.raises(ValueError, match=r"03/diff\.txt, line 2"):
        read_pairs(tmp_path / "Protocol/Split/FP", folder)
