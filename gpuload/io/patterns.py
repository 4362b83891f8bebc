"""Patterns of paths, such as `{case}/{case}_t1.nii.gz`, and the samples that they pick from a folder."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gpuload.core.conventions import is_label_name
from gpuload.core.errors import DataError
from gpuload.io.listing import whole_or_raise
from gpuload.io.paths import FilePath, Sample, resolve, visible_entries
from gpuload.io.roles import image_name_of, names_a_split

Paths = Mapping[str, FilePath | Sequence[FilePath]]
# The values of a pattern's names, as sorted pairs.
_Case = tuple[tuple[str, str], ...]

FIELD = re.compile(r"\{([^{}]+)\}")


def checked_patterns(paths: Paths) -> dict[str, list[str]]:
    """Each key's patterns, with forward slashes."""
    usage = 'paths must map keys to patterns, as in {"image": "train/{id}.dcm"}'
    if not isinstance(paths, Mapping) or not paths:
        raise TypeError(f"{usage}, got {paths!r:.80}")
    patterns = {}
    for key, given in paths.items():
        listed: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        if not listed or not all(isinstance(pattern, str | os.PathLike) for pattern in listed):
            raise TypeError(f"{usage}, got {given!r:.80} for {key!r}")
        patterns[key] = [os.fsdecode(pattern).strip().replace("\\", "/") for pattern in listed]
        if odd := [pattern for pattern in patterns[key] if not pattern or re.search("[{}]", FIELD.sub("", pattern))]:
            raise DataError(f"the pattern {odd[0]!r} is empty, or has a brace without a name or a partner")
    return patterns


def filled(parts: list[str], values: Sequence[str]) -> str:
    """`parts` are a pattern as `FIELD` splits it, and `values` stand for its names in turn."""
    return "".join(values[at // 2] if at % 2 else part for at, part in enumerate(parts))


def samples_matching(folder: str, patterns: dict[str, list[str]]) -> list[Sample]:
    """One sample for each set of values that the names in braces take. Those values are keys of the sample too."""
    every = [pattern for listed in patterns.values() for pattern in listed]
    names = {name for pattern in every for name in FIELD.findall(pattern)}
    if taken := names & patterns.keys():
        raise DataError(f"{{{min(taken)}}} in a pattern would replace the key of that name. Call it otherwise", folder)
    found = {pattern: _candidates(folder, pattern) for pattern in every}
    samples, faults = matched(folder, patterns, found)
    if "class_name" in names and "label" not in names | patterns.keys():
        classes = {sample["class_name"] for sample in samples}
        classes |= {name for pattern in every for name in _classes_of_all_splits(folder, pattern)}
        numbers = {name: number for number, name in enumerate(sorted(classes))}
        samples = [sample | {"label": numbers[sample["class_name"]]} for sample in samples]
    return whole_or_raise(samples, faults, folder)


def _classes_of_all_splits(folder: str, pattern: str) -> set[str]:
    """A class that `val/{class_name}/...` lacks must not shift the numbers that the others have in `train`."""
    parts = pattern.split("/")
    at = next((at for at, part in enumerate(parts[:-1]) if names_a_split(part)), None)
    if at is None or "{class_name}" not in pattern:
        return set()
    anywhere = "/".join([*parts[:at], "*", *parts[at + 1 :]])
    group = list(dict.fromkeys(FIELD.findall(anywhere))).index("class_name") + 1
    paths = [path for path in _candidates(folder, anywhere) if names_a_split(path.split("/")[at])]
    return {match[group] for match in map(_regex(anywhere).fullmatch, paths) if match}


def matched(
    folder: str, patterns: dict[str, list[str]], candidates: Mapping[str, Iterable[str]]
) -> tuple[list[Sample], list[DataError]]:
    """The whole samples among each pattern's `candidates`, which are written as it is, and a fault for each other."""
    files = _files_by_case(folder, patterns, candidates)
    names = {pattern: set(FIELD.findall(pattern)) for pattern in files}
    leading = [pattern for pattern in files if names[pattern] == set().union(*names.values())]
    if not leading:
        raise DataError(
            "one of the patterns must hold every name in braces, so that it tells the samples apart", folder
        )
    usual = {pattern: Counter(map(len, found.values())).most_common(1)[0][0] for pattern, found in files.items()}
    odd = {path: name for p in files if usual[p] > 1 for path, name in _odd_channels(files[p]).items()}
    samples, faults = [], []
    cases = {case for pattern in leading for case in files[pattern]}
    order = FIELD.findall(leading[0])
    for case in sorted(cases, key=lambda case: list(map(dict(case).__getitem__, order))):
        own = {p: found.get(tuple(pair for pair in case if pair[0] in names[p]), []) for p, found in files.items()}
        if lacking := next((pattern for pattern, paths in own.items() if len(paths) != usual[pattern]), None):
            wanted = filled(FIELD.split(lacking), [dict(case)[name] for name in FIELD.findall(lacking)])
            cause = f"{len(own[lacking])} files match {wanted}, and {usual[lacking]} for most"
            present = next(paths[0] for pattern in leading if (paths := own[pattern]))
            faults.append(DataError(cause if own[lacking] else f"there is no {wanted}", present))
            continue
        if stray := next((path for paths in own.values() for path in paths if path in odd), None):
            faults.append(DataError(f"most cases have {odd[stray]} as this channel", stray))
            continue
        listed = {key: [path for pattern in given for path in own[pattern]] for key, given in patterns.items()}
        samples.append({key: paths if len(paths) > 1 else paths[0] for key, paths in listed.items()} | dict(case))
    return samples, faults


def _odd_channels(found: dict[_Case, list[str]]) -> dict[str, str]:
    """The files of a `*` that stand where most cases have another, each with the name of that other."""

    def kinds(case: _Case, paths: list[str]) -> tuple[str, ...]:
        start = len(os.path.commonpath(paths)) + 1
        names = [path[start:] for path in paths]
        for name, value in case:
            # Only a value that all the names hold is the case's: the `1` of `t1` is not.
            if all(value in own for own in names):
                names = [own.replace(value, f"{{{name}}}", 1) for own in names]
        return tuple(names)

    named = {case: kinds(case, paths) for case, paths in found.items()}
    [(usual, count)] = Counter(named.values()).most_common(1)
    return {
        path: wanted
        for case, own in named.items()
        # A case that shares no name with the others is named by another scheme, and nothing shows a shift.
        if 2 * count > len(named) and set(own) & set(usual)
        for path, name, wanted in zip(found[case], own, usual, strict=False)
        if name != wanted
    }


def _files_by_case(
    folder: str, patterns: dict[str, list[str]], candidates: Mapping[str, Iterable[str]]
) -> dict[str, dict[_Case, list[str]]]:
    """A file that fits several patterns goes to the one that spells out most of it: `{id}_gt.nii` before `{id}.nii`."""
    hits: dict[str, dict[str, _Case]] = {}
    for key, listed in patterns.items():
        for pattern in listed:
            regex, names = _regex(pattern), list(dict.fromkeys(FIELD.findall(pattern)))
            matches = filter(None, map(regex.fullmatch, candidates[pattern]))
            hits[pattern] = {m[0]: tuple(sorted(zip(names, m.groups(), strict=True))) for m in matches}
            if not is_label_name(key):
                _drop_masks(hits[pattern])
    spelt = {pattern: len(FIELD.sub("", pattern).replace("*", "")) for pattern in hits}
    files: dict[str, dict[_Case, list[str]]] = {}
    for pattern, own in hits.items():
        rivals = [hits[other] for other in hits if spelt[other] > spelt[pattern]]
        files[pattern] = defaultdict(list)
        for path, case in own.items():
            if not any(path in rival for rival in rivals):
                files[pattern][case].append(os.path.normpath(os.path.join(folder, os.path.expanduser(path))))
        if not files[pattern]:
            raise DataError(f"nothing in it matches the pattern {pattern!r}", folder)
    return files


def _drop_masks(hits: dict[str, _Case]) -> None:
    """`{id}.png` also fits `7_mask.png`, which is no image if `7.png` lies beside it."""
    for path in [path for path in hits if image_name_of(path) in hits]:
        del hits[path]


def _regex(pattern: str) -> re.Pattern[str]:
    groups: dict[str, int] = {}
    parts = []
    for index, part in enumerate(FIELD.split(pattern)):
        if index % 2 == 0:
            parts.append(re.escape(part).replace(r"\*", "[^/]*"))
        elif part in groups:
            parts.append(f"(?P=g{groups[part]})")
        else:
            parts.append(f"(?P<g{groups.setdefault(part, len(groups))}>[^/]+?)")
    return re.compile("".join(parts))


def _candidates(folder: str, pattern: str) -> list[str]:
    """The files and folders that fit `pattern` part by part. Only folders that can hold one are listed."""
    resolve(pattern, folder)  # refuses a Windows drive
    if any(":" in name for name in FIELD.findall(pattern)):
        raise DataError(f"{pattern!r} gives a number a format, which only a table's columns take", folder)

    def on_disk(written: str) -> str:
        return os.path.join(folder, os.path.expanduser(written))

    found = [""]
    for depth, part in enumerate(pattern.split("/")):
        starts = [f"{path}/" if depth else "" for path in found]
        if FIELD.search(part) or "*" in part:
            fits, folders = _regex(part).fullmatch, [start for start in starts if os.path.isdir(on_disk(start))]
            found = [start + e.name for start in folders for e in visible_entries(on_disk(start)) if fits(e.name)]
        else:
            found = [start + part for start in starts if os.path.lexists(on_disk(start + part))]
    return found
