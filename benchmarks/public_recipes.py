"""Fifteen public training recipes, from `pipelines.json` in the folder `shared` beside the checkout."""

import json
from pathlib import Path

import numpy as np

from benchmarks import synthetic

SOURCE = Path(__file__).resolve().parents[2] / "shared" / "pipelines.json"
RECIPES = json.loads(SOURCE.read_text()) if SOURCE.exists() else {}


def build(T, step):
    """`T` is `gpuload.transforms` or `monai.transforms`."""
    arguments = dict(step["args"])
    if "transforms" in arguments:
        arguments["transforms"] = [build(T, inner) for inner in arguments["transforms"]]
    if "dtype" in arguments:
        names = arguments["dtype"]
        arguments["dtype"] = getattr(np, names) if isinstance(names, str) else [getattr(np, name) for name in names]
    return getattr(T, step["name"])(**arguments)


def steps(T, name):
    return [build(T, step) for step in RECIPES[name]["transforms"]]


def samples(name, count):
    """Scans of the kind that the recipe was written for."""
    recipe = RECIPES[name]
    make = {
        "ct": synthetic.ct_scans,
        "mri4": synthetic.mri_scans,
        "mri": synthetic.head_scans,
        "picture": synthetic.pictures,
    }
    files = make[recipe["data"]](count)
    if recipe["form"] == "array":
        return [item["image"] for item in files]
    return [{key: item[key] for key in recipe["transforms"][0]["args"]["keys"]} for item in files]
