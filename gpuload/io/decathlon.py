"""Lists of samples in JSON, laid out as in the Medical Segmentation Decathlon."""

from __future__ import annotations

import json
import os
from typing import Any

from gpuload.core.errors import DataError
from gpuload.io.faults import describe_os_error
from gpuload.io.formats import is_image_path
from gpuload.io.paths import FilePath, Sample, read_text, resolve


def load_decathlon_datalist(
    data_list_file_path: FilePath,
    is_segmentation: bool = True,
    data_list_key: str = "training",
    base_dir: FilePath | None = None,
) -> list[Sample]:
    """The samples under `data_list_key` in a Decathlon-style JSON file, with their paths made absolute.

    Paths resolve against `base_dir`, or else the file's own folder. With `is_segmentation`, a text `label` is always
    a path. Any other text is one if it has an image's suffix or names something that exists, other than
    a folder of its own image.
    """
    path = os.path.expanduser(data_list_file_path)
    base = os.path.dirname(path) if base_dir is None else os.path.expanduser(base_dir)
    path_keys = {"image", "label"} if is_segmentation else {"image"}
    return samples_in(read_json(path), data_list_key, path, os.path.abspath(base), path_keys)


def read_json(path: str) -> Any:
    try:
        return json.loads(read_text(path))
    except OSError as error:
        raise DataError(describe_os_error(error), path) from None
    except json.JSONDecodeError as error:
        raise DataError(
            f"it is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}", path
        ) from None
    except RecursionError:
        raise DataError("it is nested too deeply to be a list of samples", path) from None


def samples_in(document: Any, section: str, path: str, base: str, path_keys: set[str]) -> list[Sample]:
    sections = {"training": document} if isinstance(document, list) else document
    if not isinstance(sections, dict):
        raise DataError("it holds neither a list of samples nor an object of such lists", path)
    if not isinstance(entries := sections.get(section), list):
        lists = [name for name, value in sections.items() if isinstance(value, list)]
        raise DataError(f"it has no list named {section!r}. Its lists: {', '.join(map(repr, lists)) or 'none'}", path)
    samples = []
    for number, entry in enumerate(entries, 1):
        try:
            samples.append(_sample(entry, base, path_keys))
        except DataError as error:
            raise DataError(f"entry {number} of {section!r}: {error.cause}", path) from None
    return samples


def _sample(entry: Any, base: str, path_keys: set[str]) -> Sample:
    fields = {"image": entry} if isinstance(entry, str | list) else entry
    if not isinstance(fields, dict) or not fields:
        raise DataError(f"expected a path or an object of paths, got {entry!r:.60}")
    if "image" in fields and not _is_text(fields["image"]):
        raise DataError(f"'image' must be a path or a list of paths, got {fields['image']!r:.60}")
    sample = {key: _resolved(value, base, key in path_keys) for key, value in fields.items()}
    # A class or a patient is often named like the folder that the image lies in.
    names = [key for key, value in sample.items() if key not in path_keys and _holds(value, sample.get("image"))]
    return sample | {key: fields[key] for key in names}


def _holds(folder: Any, image: Any) -> bool:
    first = image[0] if isinstance(image, list) else image
    return isinstance(folder, str) and os.path.isabs(folder) and str(first).startswith(folder + os.sep)


def _is_text(value: Any) -> bool:
    parts = value if isinstance(value, list) else [value]
    return bool(parts) and all(isinstance(part, str) and part.strip() for part in parts)


def _resolved(value: Any, base: str, is_path: bool) -> Any:
    if not _is_text(value):
        return value
    if isinstance(value, list):
        return [_resolved(part, base, is_path) for part in value]
    if is_path or is_image_path(value.strip()) or os.path.exists(os.path.join(base, value.replace("\\", "/"))):
        return resolve(value, base)
    return value
