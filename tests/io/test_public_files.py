"""Every entry of ../shared/data/expected.json: real files, with the values on which other readers agreed."""

import json
from pathlib import Path

import numpy as np
import pytest

from gpuload.core.errors import DataError
from gpuload.io import read

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
if not (DATA / "expected.json").exists():
    pytest.skip(f"the public sample files are not in {DATA}", allow_module_level=True)
EXPECTED = json.loads((DATA / "expected.json").read_text())
# Of the entries that a reader may refuse, gpuload reads all but the mosaic.
REFUSED = [name for name, entry in EXPECTED.items() if "refuse" in entry] + ["dicom/siemens_mosaic.dcm"]


def probe_indices(probe, image):
    rank = image.array.ndim - 1
    if "ras" in probe:
        position = np.linalg.solve(image.affine, [*probe["ras"], 1])[:3]
        np.testing.assert_allclose(position, position.round(), atol=0.05, err_msg="the probe is not a voxel centre")
        assert position.round().min() >= 0
        yield tuple(position.round().astype(int)[:rank])
    for key in ("xy", "ijk"):
        if key in probe:
            yield (*probe[key], 0)[:rank]


@pytest.mark.parametrize("name", REFUSED)
def test_refused_with_the_name_of_the_file(name):
    with pytest.raises(DataError) as refusal:
        read(DATA / name)
    assert str(DATA / name) in str(refusal.value)


@pytest.mark.parametrize("name", [name for name in EXPECTED if name not in REFUSED])
def test_shape_statistics_and_probes(name):
    expected = EXPECTED[name]
    image = read(DATA / name)
    array = image.array
    assert sorted(length for length in array.shape[1:] if length > 1) == expected["spatial_shape_sorted"]
    assert len(array) == expected["channels"]
    assert np.isnan(array).sum() == expected.get("nan_count", 0)

    if "inverted_about" in expected:  # the stated values are those before MONOCHROME1 is inverted
        array = expected["inverted_about"] - array

    tolerance = expected.get("tolerance", 1e-5 * max(abs(expected["min"]), abs(expected["max"])))
    statistics = [np.nanmin(array), np.nanmax(array), np.nanmean(array, dtype=np.float64)]
    np.testing.assert_allclose(statistics, [expected[key] for key in ("min", "max", "mean")], rtol=0, atol=tolerance)
    for probe in expected["probes"]:
        for index in probe_indices(probe, image):
            # An array file keeps NumPy's axis order, in which the row comes first.
            voxel = array[:, *(index[::-1] if name.endswith(".npy") else index)]
            np.testing.assert_allclose(voxel, probe["values"], rtol=0, atol=tolerance)
