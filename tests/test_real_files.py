"""The head of a real recipe on real scans, against MONAI."""

import monai.transforms
import numpy as np
import pytest

import gpuload
from tests.support import assert_same, numpy

BOTH = ("image", "label")
PAIRS = {
    "ct": ("ct/example_ct.nii.gz", "ct/example_ct_mask.nii.gz"),
    "small ct": ("ct/example_ct_sm.nii.gz", "ct/example_ct_sm_mask.nii.gz"),
    "uint8 mr": tuple(f"Task04_Hippocampus/{kind}Tr/hippocampus_001.nii.gz" for kind in ("images", "labels")),
    "float mr": tuple(f"Task04_Hippocampus/{kind}Tr/hippocampus_003.nii.gz" for kind in ("images", "labels")),
}
# Permuted, oblique, scaled, big-endian, 4D, NIfTI-2, qform only, and one slice.
ODD = [
    "anatomical.nii",
    *(f"{name}.nii.gz" for name in ("PIL", "someones_epi", "example4d", "example_nifti2", "zstat1", "single_slice")),
]
# No simple ratio to the files' spacings, so that no voxel reads a tie between two labels, which float noise decides.
PIXDIM = (1.5013, 1.4987, 2.0071)


def compare(recipe, item, device):
    ours = gpuload.CacheDataset([item], recipe(gpuload.transforms), progress=False, device=device)[0]
    theirs = monai.transforms.Compose(recipe(monai.transforms))(item)
    assert ours.keys() == theirs.keys()
    for key in item:
        assert_same(ours[key], theirs[key], rounding=0 if key == "label" else 1e-6)
        np.testing.assert_allclose(numpy(ours[key].affine), numpy(theirs[key].affine), atol=1e-9)
    for key in ours.keys() - item.keys():
        np.testing.assert_array_equal(ours[key], theirs[key])


@pytest.mark.parametrize("pair", PAIRS)
def test_the_spleen_head(shared, device, pair):
    def recipe(T):
        return [
            T.LoadImaged(BOTH),
            T.EnsureChannelFirstd(BOTH),
            T.ScaleIntensityRanged("image", a_min=-57, a_max=164, b_min=0.0, b_max=1.0, clip=True),
            T.CropForegroundd(BOTH, source_key="image", allow_smaller=True),
            T.Orientationd(BOTH, axcodes="RAS"),
            T.Spacingd(BOTH, pixdim=PIXDIM, mode=("bilinear", "nearest")),
            T.SpatialPadd(BOTH, (96, 96, 96)),
        ]

    compare(recipe, {key: str(shared / "data" / path) for key, path in zip(BOTH, PAIRS[pair], strict=True)}, device)


@pytest.mark.parametrize("name", ODD)
def test_files_with_odd_geometry(shared, device, name):
    def recipe(T):
        return [
            T.LoadImaged("image", ensure_channel_first=True),
            T.Orientationd("image", axcodes="LPS"),
            T.Spacingd("image", pixdim=2 * np.array(PIXDIM)),
            T.NormalizeIntensityd("image", channel_wise=True),
        ]

    compare(recipe, {"image": str(shared / "data" / "nifti" / name)}, device)
