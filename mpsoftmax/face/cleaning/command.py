"""`mpsoftmax clean`: find what is wrong with a data set's labels, and list the clean set."""

import argparse
import json
import sys
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mpsoftmax.face.cleaning.embeddings import files_in_the_way, kept_embeddings
from mpsoftmax.face.cleaning.findings import NO_ONE, clean, sound_labels
from mpsoftmax.face.cleaning.findings_table import write_findings
from mpsoftmax.face.cleaning.people import rows_by_person
from mpsoftmax.face.cleaning.report import TITLES, Named, write_report
from mpsoftmax.face.cleaning.search import nearest_people
from mpsoftmax.face.cleaning.tested_people import open_test_set
from mpsoftmax.face.cleaning.thresholds import MEANINGS, Thresholds, measure
from mpsoftmax.face.data.dataset import Dataset
from mpsoftmax.face.data.formats import people_of
from mpsoftmax.face.data.sweep import SOURCE_HELP, add_source_options, open_source
from mpsoftmax.face.data.write_list import write_list
from mpsoftmax.face.verification.batches import normalised
from mpsoftmax.face.verification.models import add_model_arguments, open_named_model
from mpsoftmax.run.config import RunConfig
from mpsoftmax.run.devices import Devices, choose_devices
from mpsoftmax.run.files import refuse_own_input, replacing, write_text
from mpsoftmax.run.launchers import under_mpiexec, under_torchrun
from mpsoftmax.run.settings import flag_of

CLEAN, FINDINGS, REPORT, SUMMARY = "clean.csv", "findings.csv", "report.html", "clean.json"
EMBEDDINGS, TEST_EMBEDDINGS = "data_embeddings.npy", "test_embeddings.npy"

_CLEAR_SEPARATION = 2.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", dest="path", required=True, help=SOURCE_HELP)
    add("--output", type=Path, required=True, metavar="DIR", help=f"for {CLEAN} and {REPORT}")
    test = parser.add_mutually_exclusive_group().add_argument
    test("--test-data", metavar="PATH", help="labelled images, whose people are left out")
    test("--test-pairs", metavar="FILE", help="the same for a pair list or a .bin file")
    add("--test-images", metavar="DIR", help="the folder that the test list's paths start from")
    for name, meaning in MEANINGS.items():
        add(flag_of(name), type=float, metavar="COSINE", help=f"{meaning} (default: from the data)")
    add("--shown", type=int, default=500, metavar="N", help="of each kind in the report (500)")
    add("--overwrite", action="store_true", help="replace files that clean has not written")
    add("--json", action="store_true", help="print the summary as JSON")
    add("--gpus", type=int, help="devices that search (default: all)")
    add("--cpu", action="store_true", help="search on that many CPU contexts or ranks")
    add("--framework", choices=["auto", "gluon", "torch"], default="auto", help="for the search")
    add_model_arguments(parser, batch_size=64)
    add_source_options(parser)


def run(args: argparse.Namespace) -> int:
    output, given = args.output.expanduser(), _given_thresholds(args)
    _check_output(args, output)
    devices = _devices(args)
    dataset = open_source(args)
    test_set = open_test_set(args.test_data, args.test_pairs, args.test_images)
    for note in dataset.notes:
        _say(note)
    embedded = partial(
        kept_embeddings,
        model=open_named_model(args),
        batch_size=args.batch_size,
        workers=args.workers,
    )
    embeddings = embedded(output / EMBEDDINGS, dataset)
    test, test_means = None, embeddings[:0]
    if test_set is not None:
        people = rows_by_person(test_set.labels, test_set.num_classes)
        units = embedded(output / TEST_EMBEDDINGS, test_set)
        test_means = normalised(np.stack([units[rows].sum(0) for rows in people]))
        test = Named(test_set, people_of(test_set), people)
    summary = write_results(
        output, dataset, embeddings, given, devices, args.shown, test, test_means
    )
    print(json.dumps(summary) if args.json else _as_text(summary))
    return 0


def write_results(
    output: Path,
    dataset: Dataset,
    embeddings: np.ndarray,
    given: dict[str, float],
    devices: Devices,
    shown: int,
    test: Named | None = None,
    test_means: np.ndarray | None = None,
) -> dict[str, Any]:
    """All that follows the embedding. Returns the summary."""
    labels = sound_labels(embeddings, dataset.labels)
    thresholds = _thresholds(embeddings, rows_by_person(labels, dataset.num_classes), given)
    search = partial(nearest_people, devices=devices, folder=output)
    test_means = embeddings[:0] if test_means is None else test_means
    cleaned = clean(embeddings, labels, thresholds, search, test_means)
    kept = cleaned.labels[cleaned.labels != NO_ONE]
    summary = {
        "path": str(output),
        "images": len(dataset),
        "people": dataset.num_classes,
        "clean_images": len(kept),
        "clean_people": len(np.unique(kept)),
        "thresholds": thresholds._asdict(),
        "findings": {kind: len(found) for kind, found in cleaned.findings.items()},
    }
    names = people_of(dataset)
    with (
        replacing(output / CLEAN) as clean_file,
        replacing(output / FINDINGS) as findings_file,
        replacing(output / REPORT) as report_file,
    ):
        write_list(clean_file, dataset.images, cleaned.labels, names)
        write_findings(findings_file, dataset, names, test.names if test else (), cleaned)
        data = Named(dataset, names, cleaned.examples)
        write_report(report_file, _overview(summary), data, test, cleaned, shown)
    checksums = {name: _checksum(output / name) for name in (CLEAN, FINDINGS, REPORT)}
    write_text(output / SUMMARY, json.dumps(summary | {"crc32": checksums}, indent=2) + "\n")
    return summary


def _say(line: str) -> None:
    print(line, file=sys.stderr)


def _given_thresholds(args: argparse.Namespace) -> dict[str, float]:
    given = {name: value for name in MEANINGS if (value := getattr(args, name)) is not None}
    for name, value in given.items():
        if not -1 <= value <= 2:
            raise ValueError(f"{flag_of(name)} {value} is not a cosine, or 2 for never")
    if args.shown < 0:
        raise ValueError(f"--shown {args.shown} is negative")
    return given


def _check_output(args: argparse.Namespace, output: Path) -> None:
    """A second run replaces the first one's results, unless the user has edited them."""
    inputs = [Path(x).expanduser() for x in (args.path, args.test_data, args.test_pairs) if x]
    results = [output / name for name in (CLEAN, FINDINGS, REPORT)]
    refuse_own_input(inputs, results, "choose another --output")
    if args.overwrite:
        return
    written = {}
    with suppress(OSError, ValueError, KeyError, TypeError):
        written = dict(json.loads((output / SUMMARY).read_bytes())["crc32"])
    others = [x for x in results if x.exists() and _checksum(x) != written.get(x.name)]
    if not written and (output / SUMMARY).exists():
        others.append(output / SUMMARY)
    others += files_in_the_way(output / EMBEDDINGS)
    if args.test_data or args.test_pairs:
        others += files_in_the_way(output / TEST_EMBEDDINGS)
    if others:
        raise ValueError(f"{others[0]} is not as clean wrote it; pass --overwrite to replace it")


def _checksum(file: Path) -> int:
    crc = 0
    with open(file, "rb") as stream:
        while block := stream.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


def _devices(args: argparse.Namespace) -> Devices:
    if under_torchrun() or under_mpiexec():
        raise ValueError("clean starts its own processes: run it without torchrun or mpiexec")
    if args.gpus is not None and args.gpus < 1:
        raise ValueError(f"--gpus {args.gpus} is not positive")
    # Devices are chosen as for a training run, which must have a length.
    config = RunConfig(framework=args.framework, gpus=args.gpus, cpu=args.cpu, steps=1)
    return choose_devices(config, cpu_will_do=True)


def _thresholds(
    embeddings: np.ndarray, people: list[np.ndarray], given: dict[str, float]
) -> Thresholds:
    if len(given) == len(MEANINGS):
        return Thresholds(**given)
    cosines = measure(embeddings, people)
    if cosines is None:
        raise ValueError(
            "thresholds are measured on two people or more, of whom one has two images: "
            f"for this data, give {', '.join(map(flag_of, MEANINGS))}"
        )
    _say(
        "cosines with a person's mean: {:.2f} +- {:.2f} for their own images, "
        "{:.2f} +- {:.2f} for others'".format(*cosines.own, *cosines.stranger)
    )
    if cosines.separation < _CLEAR_SEPARATION:
        _say("this model hardly tells these people apart, so it will miss much: try a better one")
    return cosines.thresholds()._replace(**given)


def _overview(summary: dict[str, Any]) -> list[str]:
    flags = (f"{flag_of(name)} {value:g}" for name, value in summary["thresholds"].items())
    kept = "{clean_images:,} of {images:,} images, and {clean_people:,} of {people:,} people"
    return [f"Thresholds: {' '.join(flags)}", f"{CLEAN} keeps {kept.format(**summary)}."]


def _as_text(summary: dict[str, Any]) -> str:
    thresholds, kept = _overview(summary)
    counts = (f"{TITLES[kind][0]}: {count:,}" for kind, count in summary["findings"].items())
    return "\n".join([thresholds, *counts, f"{kept} See {Path(summary['path'], REPORT)}"])
