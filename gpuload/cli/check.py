"""`gpuload check`: reads a whole dataset, reports every fault, and describes the rest."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from nibabel.orientations import aff2axcodes
from tqdm import tqdm

from gpuload.core.conventions import is_label_name
from gpuload.core.errors import DataError, SetupError
from gpuload.core.memory import cores, ram
from gpuload.core.sizes import format_size
from gpuload.core.text import printable
from gpuload.io import datalist, decoded_size_hint
from gpuload.io.limits import size_limit
from gpuload.io.listing import IncompleteSamples
from gpuload.io.options import ReadOptions
from gpuload.io.paths import Sample, first_few
from gpuload.io.survey import Measured, SampleSurvey, has_folder, image_keys, survey_sample

Report = dict[str, Any]

# A sample in flight is its stored voxels and a float32 copy of them.
_WORKING_COPIES = 5
_SAMPLES_SIZED = 32
_WARNINGS_SHOWN = 20


def check(
    source: Annotated[Path, typer.Argument(help="A dataset folder, a dataset.json, a CSV, or one image.")],
    labels: Annotated[Path | None, typer.Option(help="A folder of labels, matched with the images by name.")] = None,
    section: Annotated[str, typer.Option(help="The part of the dataset: training, validation or test.")] = "training",
    paths: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=PATTERN", help="Where a key's files are, as in 'image={id}/ct.nii'. Repeat it for more."
        ),
    ] = None,
    series: Annotated[str | None, typer.Option(help="The UID or description of the series in DICOM folders.")] = None,
    npz_keys: Annotated[
        list[str] | None, typer.Option(metavar="KEY=ARRAY", help="The array of an .npz or HDF5 file that a key reads.")
    ] = None,
    segments: Annotated[
        list[str] | None, typer.Option(help="A segment of the DICOM segmentation objects, by number or label.")
    ] = None,
    picture_mode: Annotated[str | None, typer.Option(help="Read every picture as L (grey) or as RGB.")] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Samples read at once. By default, what cores and memory allow.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Read every sample, list all faults, and describe the dataset. Exits with 1 if there is a fault."""
    try:
        size_limit()
    except ValueError as error:
        raise SetupError(str(error)) from None
    options = _read_options(series, _by_key(npz_keys, "--npz-keys"), segments, picture_mode)
    try:
        samples, listing_faults = datalist(source, labels, section=section, paths=_by_key(paths, "--paths") or None), []
    except IncompleteSamples as error:
        samples, listing_faults = error.samples, error.faults
        if error.advice:
            listing_faults.append(DataError(f"{error.advice}, or --paths KEY=PATTERN here", error.source))
    except DataError as error:
        if not as_json:
            raise
        samples, listing_faults = [], [error]
    if series is not None and samples and not any(map(has_folder, samples)):
        raise typer.BadParameter("no sample is a DICOM folder, so there is none to choose", param_hint="--series")
    report = _report(samples, _survey(samples, options, workers or _affordable_workers(samples)), listing_faults)
    typer.echo(json.dumps(report, indent=2) if as_json else "\n".join(map(printable, _lines(report))))
    if report["faults"]:
        raise typer.Exit(1)


def _by_key(entries: list[str] | None, option: str) -> dict[str, list[str]]:
    """The values of an option that is given as KEY=VALUE, any number of times."""
    found: dict[str, list[str]] = {}
    for key, _, value in (entry.partition("=") for entry in entries or ()):
        if not (key and value):
            raise typer.BadParameter(f"expected KEY=VALUE, such as image=..., got {key!r}", param_hint=option)
        found.setdefault(key, []).append(value)
    return found


def _read_options(
    series: str | None, arrays: dict[str, list[str]], segments: list[str] | None, picture_mode: str | None
) -> dict[str, ReadOptions]:
    chosen = [int(segment) if segment.isdecimal() else segment for segment in segments or ()]
    try:
        options = ReadOptions(series=series, segments=chosen or None, picture_mode=picture_mode)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    return {"": options} | {key: dataclasses.replace(options, npz_keys=names) for key, names in arrays.items()}


def _affordable_workers(samples: list[Sample]) -> int:
    sized = samples[:: max(1, len(samples) // _SAMPLES_SIZED)]
    largest = max((decoded_size_hint(sample[key]) for sample in sized for key in image_keys(sample)), default=0)
    return max(1, min(cores(), ram()[1] // (2 * _WORKING_COPIES * largest + 1)))


def _survey(samples: list[Sample], options: dict[str, ReadOptions], workers: int) -> list[SampleSurvey]:
    pool = ThreadPoolExecutor(workers)
    try:
        surveys = pool.map(functools.partial(survey_sample, options=options), samples)
        return list(tqdm(surveys, total=len(samples), desc="Reading", unit="sample", leave=False, disable=None))
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C must not wait for the rest of the dataset


def _report(samples: list[Sample], surveys: list[SampleSurvey], listing_faults: list[DataError]) -> Report:
    by_key: dict[str, list[Measured]] = defaultdict(list)
    for survey in surveys:
        for key, image in survey.images.items():
            by_key[key].append(image)
    _mark_odd_layouts(surveys, by_key)
    _mark_copies(surveys)
    classes = Counter(
        str(sample.get("class_name", sample["label"]))
        for sample in samples
        if "label" in sample and "label" not in image_keys(sample)
    )
    return {
        "samples": len(samples),
        "sound_samples": sum(not survey.faults for survey in surveys),
        "keys": {key: _describe(images) for key, images in by_key.items()},
        "samples_per_class": dict(sorted(classes.items())),
        "cache_bytes": sum(_cached_size(image) for images in by_key.values() for image in images),
        "faults": _findings([*listing_faults, *(fault for survey in surveys for fault in survey.faults)]),
        "warnings": _findings(warning for survey in surveys for warning in survey.warnings),
    }


def _findings(errors: Iterable[DataError]) -> list[Report]:
    return [{"file": error.source, "key": error.key, "cause": error.cause} for error in errors]


def _mark_odd_layouts(surveys: list[SampleSurvey], by_key: dict[str, list[Measured]]) -> None:
    """No crop or resize lets a colour picture share a batch with grey ones, or a slice with volumes."""

    def layout(image: Measured) -> str:
        return f"{len(image.shape)}D with {_count(image.channels, 'channel')}"

    usual = {key: Counter(map(layout, images)).most_common(1)[0][0] for key, images in by_key.items()}
    for survey in surveys:
        for key, image in survey.images.items():
            if layout(image) != usual[key]:
                survey.faults.append(DataError(f"it is {layout(image)}, but most are {usual[key]}", image.file, key))


def _mark_copies(surveys: list[SampleSurvey]) -> None:
    """The same scan twice can land on both sides of a split."""
    seen: dict[tuple[str, str], Measured] = {}
    for survey in surveys:
        for key, image in survey.images.items():
            if not is_label_name(key) and (first := seen.setdefault((key, image.digest), image)) is not image:
                survey.warnings.append(DataError(f"it has the same voxels as {first.file}", image.file, key))


def _cached_size(image: Measured) -> int:
    fits_a_byte = image.classes is not None and image.low >= 0 and image.high <= 255
    return image.channels * math.prod(image.shape) * (1 if fits_a_byte else 4)


def _describe(images: list[Measured]) -> Report:
    axis_codes: Any = aff2axcodes
    rank = Counter(len(image.shape) for image in images).most_common(1)[0][0]
    alike = [image for image in images if len(image.shape) == rank]
    orientations: Counter[str] = Counter()
    for affine, count in Counter(image.affine.tobytes() for image in alike).items():
        orientations["".join(axis_codes(np.frombuffer(affine).reshape(4, 4))[:rank])] += count
    description = {
        "files": len(images),
        "channels": dict(Counter(image.channels for image in images).most_common()),
        "dtypes": dict(Counter(image.dtype for image in images).most_common()),
        "shape": _spread([image.shape for image in alike]),
        "spacing": _spread([np.linalg.norm(image.affine[:3, :rank], axis=0) for image in alike]),
        "orientations": dict(orientations.most_common()),
    }
    if finite := [image for image in images if image.finite_voxels]:
        description["intensity"] = {
            "lowest": _spread([image.low for image in finite]),
            "mean": _spread([image.mean for image in finite]),
            "highest": _spread([image.high for image in finite]),
        }
    if labels := [image.classes for image in images if image.classes]:
        voxels: Counter[int] = Counter()
        for classes in labels:
            voxels.update(classes)
        files = Counter(value for classes in labels for value in classes)
        description["classes"] = {value: {"files": files[value], "voxels": voxels[value]} for value in sorted(voxels)}
    return description


def _spread(values: Any) -> Report:
    least, median, most = np.percentile(values, [0, 50, 100], axis=0, method="lower").tolist()
    return {"min": least, "median": median, "max": most}


def _lines(report: Report) -> Iterator[str]:
    for key, description in report["keys"].items():
        yield f"{key} ({_count(description['files'], 'file')})"
        yield from (f"  {name:<15}{text}" for name, text in _rows(description))
        yield ""
    if report["samples_per_class"]:
        yield f"Samples per class: {_tally(report['samples_per_class'])}"
    if report["keys"]:
        size = format_size(report["cache_bytes"])
        yield f"Cache: about {size} before any crop or resampling (images as float32, labels as uint8)"
        yield ""
    for kind, shown in (("warning", _WARNINGS_SHOWN), ("fault", None)):
        findings = report[f"{kind}s"]
        for finding in findings[:shown]:
            yield f"{kind}: {DataError(finding['cause'], finding['file'], finding['key'])}"
        if shown and len(findings) > shown:
            yield f"{kind}: and {len(findings) - shown} more, which --json lists"
    yield (
        f"{report['sound_samples']} of {_count(report['samples'], 'sample')} sound: "
        f"{_count(len(report['faults']), 'fault')}, {_count(len(report['warnings']), 'warning')}"
    )


def _rows(description: Report) -> Iterator[tuple[str, str]]:
    yield "channels", _tally(description["channels"])
    yield "type", _tally(description["dtypes"])
    yield "shape", _range(description["shape"])
    yield "spacing, mm", _range(description["spacing"])
    yield "orientation", _tally(description["orientations"])
    if classes := description.get("classes"):
        total = sum(counts["voxels"] for counts in classes.values())
        for value, counts in classes.items():
            yield (
                f"class {value}",
                f"{100 * counts['voxels'] / total:.3g}% of voxels, in {_count(counts['files'], 'file')}",
            )
    else:
        for name, spread in description.get("intensity", {}).items():
            yield f"{name} value", _range(spread)


def _range(spread: Report) -> str:
    least, median, most = (" x ".join(f"{number:.6g}" for number in np.ravel(value)) for value in spread.values())
    return least if least == most else f"{least} to {most}, median {median}"


def _tally(counts: dict[Any, int]) -> str:
    return str(*counts) if len(counts) == 1 else first_few([f"{name} ({count})" for name, count in counts.items()], 30)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
