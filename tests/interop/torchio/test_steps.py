"""Each translated step against TorchIO's, on phantoms and on real scans, all with oblique and anisotropic grids."""

import copy

import numpy as np
import pytest
import torch
import torchio as tio
from scipy import stats

from gpuload.interop.torchio import deformations
from tests.interop.torchio.scans import as_floats, assert_same_subject, oblique, phantom, translated_draws

# Random warps work out positions in float32, where ITK uses float64. That moves a blended value by the gradient times
# a few millionths of a voxel, and puts the rare position that is as near to a voxel's face on its other side.
WARP_ROUNDING, WARP_STRAYS = 2e-5, 2e-4
LANDMARKS = np.array([0, 5, 12, 16, 21, 30, 41, 52, 60, 66, 71, 85, 100.0])


def real_scan(path):
    image = tio.ScalarImage(path)
    voxels = image.data[:2].float()
    parts = torch.bucketize(voxels[:1], voxels.quantile(torch.tensor([0.7, 0.85, 0.95]))).to(torch.uint8)
    return tio.Subject(
        t1=tio.ScalarImage(tensor=voxels, affine=image.affine), parts=tio.LabelMap(tensor=parts, affine=image.affine)
    )


@pytest.fixture(
    scope="module",
    params=[
        "phantom",
        pytest.param("phantom on the GPU", marks=pytest.mark.cuda),
        "example4d.nii.gz",
        "someones_epi.nii.gz",
    ],
)
def case(request):
    """A subject and a device."""
    if request.param.startswith("phantom"):
        return phantom(len(request.param) % 2), "cuda" if "GPU" in request.param else "cpu"
    return real_scan(request.getfixturevalue("shared") / "data" / "nifti" / request.param), "cpu"


FIXED = [
    tio.ToCanonical(),
    tio.ToOrientation("PIL"),
    tio.Resample((3**0.5, 1.3**0.5, 8**0.5)),  # no simple ratio to a scan's spacing, which would make more ties
    tio.Resample(5**0.5, image_interpolation="nearest", include=["t1"]),
    tio.Resample(((19, 23, 17), oblique(5))),
    tio.Compose([tio.Resample(np.pi, exclude=["t1"]), tio.Resample("parts")]),
    tio.Crop((1, 2, 3, 0, 2, 1)),
    tio.Pad((1, 2, 3, 0, 2, 1), padding_mode=2.5),
    *(tio.Pad((3, 1, 2), padding_mode=mode) for mode in ("reflect", "wrap", "minimum", "mean", "median")),
    tio.CropOrPad((16, 21, 14)),
    tio.CropOrPad((3.0, None, 2.1), units="cm", padding_mode="edge"),
    tio.CropOrPad((16, 25, 9), mask_name="parts", labels=[3]),
    tio.CropOrPad(mask_name="parts", labels=[3]),
    tio.CropOrPad(mask_name="parts", labels=[9]),
    tio.CropOrPad((16, 99, 9), only_crop=True),
    tio.CropOrPad((16, 99, 9), only_pad=True),
    tio.EnsureShapeMultiple(8),
    tio.EnsureShapeMultiple((4, 5, 7), method="crop"),
    *(tio.ZNormalization(mask) for mask in (None, tio.ZNormalization.mean, "Anterior", (1, 2, 3))),
    tio.RescaleIntensity((-1, 1)),
    tio.RescaleIntensity(percentiles=(0.5, 99.5), masking_method=tio.ZNormalization.mean),
    tio.RescaleIntensity((0, 255), (2, 90), "left", in_min_max=(-100, 700)),
    tio.Clamp(30, 400.5),
    tio.Clamp(out_max=90),
    tio.HistogramStandardization({"t1": LANDMARKS}),
    tio.HistogramStandardization({"t1": LANDMARKS}, tio.ZNormalization.mean),
    tio.OneHot(),
    tio.OneHot(6),
    tio.RemapLabels({1: 2, 2: 1, 3: 7}),
    tio.RemapLabels({0: 4, 2: 1}, "Right"),
    tio.RandomFlip((0, 2), 1),
    tio.RandomFlip(("LR", "Superior"), 1, exclude=["parts"]),
]


@pytest.mark.parametrize("step", FIXED, ids=lambda step: step.name)
def test_fixed_steps(case, step):
    subject, device = case
    has_ties = isinstance(step, tio.Resample | tio.Compose)
    assert_same_subject(translated_draws(step, subject, device)[0], step(subject), has_ties=has_ties)


@pytest.mark.parametrize(
    "step",
    [
        tio.ZNormalization("parts"),
        tio.RescaleIntensity(masking_method="parts"),
        tio.HistogramStandardization({"t1": LANDMARKS}, "parts"),
    ],
)
def test_a_label_as_the_mask_counts_its_zeros_too(step):
    subject = phantom(channels=1)
    subject.t1.data[:, ::2] = 0
    assert_same_subject(translated_draws(step, subject)[0], step(subject))


def test_a_flat_image_is_not_rescaled():
    subject = phantom()
    subject.t1.data[:] = 7
    assert_same_subject(translated_draws(tio.RescaleIntensity(), subject)[0], subject)


def test_ties_round_upwards_and_integers_stay_integers():
    subject = phantom(affine=np.diag([1.0, -1, 2, 1]), dtype=np.int16, shape=(20, 18, 16))
    subject.t1.data[:, :9] = -1000
    assert_same_subject(translated_draws(tio.Resample(2), subject)[0], tio.Resample(2)(subject), 0)
    step = tio.Resample((0.77, 1.31, 1.9))
    [row], theirs = translated_draws(step, subject), step(subject)
    assert_same_subject(row, theirs, 0, strays=1e-3)  # those that float32 puts across a whole number
    assert np.abs(row["t1"][0] - theirs.t1.numpy()).max() <= 1


def test_a_plane_that_torchio_loses_to_rounding_is_lost_here_too():
    subject = phantom(0)
    step = tio.Resample(subject.spacing)
    assert translated_draws(step, subject)[0]["t1"][0].shape == step(subject).t1.shape != subject.t1.shape


def fixed_twin(step, details):
    """TorchIO's fixed step for the numbers that gpuload drew."""
    arrays = {name: np.array(value) for name, value in details.items()}
    match step:
        case tio.RandomFlip():
            return tio.Flip(np.flatnonzero(details["axes"]).tolist())
        case tio.RandomAffine():
            names = ("center", "default_pad_value", "default_pad_label", "label_interpolation")
            return tio.Affine(**details, **{name: getattr(step, name) for name in names})
        case tio.RandomAnisotropy():
            return tio.RandomAnisotropy(details["axis"], (details["downsampling"],) * 2, scalars_only=step.scalars_only)
        case tio.RandomBiasField():
            return tio.BiasField(details["coefficients"], step.order)
        case tio.RandomMotion():
            return tio.Motion(**arrays, image_interpolation=step.image_interpolation)
        case tio.RandomSpike():
            return tio.Spike(arrays["positions"][: details["count"]], details["intensity"])
    return getattr(tio, step.name.removeprefix("Random"))(**details)


def assert_replayed(step, subject, device, rounding, strays=0.0, has_ties=False):
    rows = translated_draws(step, subject, device, count=5, seed=1)
    assert {row["t1"][2].applied for row in rows} == {True, False}
    for row in rows:
        record = row["t1"][2]
        theirs = fixed_twin(step, record.details)(subject) if record.applied else copy.deepcopy(subject)
        floats = [name for name, (voxels, *_) in row.items() if voxels.dtype == np.float32]
        assert_same_subject(row, theirs if record.applied else as_floats(theirs, floats), rounding, strays, has_ties)


WARPS = [
    tio.RandomAffine(0.3, 25, 4, p=0.6),
    tio.RandomAffine(0.1, 5, 2, True, "origin", 17, 5, label_interpolation="linear", p=0.6),
]
ARTEFACTS = [
    tio.RandomFlip((0, 1, 2), p=0.6),
    tio.RandomBiasField(p=0.6),
    tio.RandomBiasField(0.3, 0, p=0.6),
    tio.RandomBlur((0, 4), p=0.6),
    tio.RandomGamma(p=0.6),
    tio.RandomGhosting(p=0.6),
    tio.RandomGhosting((2, 3), (1, 2), restore=(0.1, 0.4), p=0.6),
    tio.RandomSpike((1, 3), p=0.6),
]


@pytest.mark.parametrize("step", WARPS, ids=lambda step: step.name)
def test_warps(case, step):
    assert_replayed(step, *case, WARP_ROUNDING, WARP_STRAYS)


@pytest.mark.parametrize("step", ARTEFACTS, ids=lambda step: step.name)
def test_artefacts(case, step):
    assert_replayed(step, *case, 3e-6)


def test_motion(case):
    assert_replayed(tio.RandomMotion(4, 3, 3, p=0.6), *case, WARP_ROUNDING, 20 * WARP_STRAYS)  # a stray marks its line


@pytest.mark.parametrize("scalars_only", [True, False])
def test_anisotropy(case, scalars_only):
    def untied(length, spacing):
        """An odd length has no tie on the way down, unless rounding costs it a plane."""
        return next(n for n in range(length, 0, -1) if n % 2 and n * spacing / spacing >= n)

    subject = tio.CropOrPad(list(map(untied, case[0].spatial_shape, case[0].spacing)))(case[0])
    assert_replayed(
        tio.RandomAnisotropy(scalars_only=scalars_only, p=0.6), subject, case[1], 2e-6, has_ties=not scalars_only
    )


@pytest.mark.parametrize("step", [*WARPS, *ARTEFACTS, tio.RandomMotion(4, 3, p=0.6)], ids=lambda step: step.name)
def test_2d_images(step):
    assert_replayed(step, phantom(shape=(21, 19, 1), affine=np.diag([0.9, 1.2, 3, 1])), "cpu", WARP_ROUNDING)


def assert_bent_alike(subject, device, monkeypatch):
    seen, draw = [], deformations.control_points
    monkeypatch.setattr(deformations, "control_points", lambda *given: seen.append(draw(*given)) or seen[-1])
    step = tio.RandomElasticDeformation((5, 7, 6), (3, 4, 5), p=0.7)
    bent = [row for row in translated_draws(step, subject, device, count=3) if row["t1"][2].applied]
    assert bent
    for row, points in zip(bent, np.moveaxis(seen[-1], -1, 0), strict=True):
        theirs = step.get_params(step.num_control_points, step.max_displacement, step.num_locked_borders)
        assert np.array_equal(points == 0, theirs == 0)
        assert_same_subject(row, tio.ElasticDeformation(points, (3, 4, 5))(subject), WARP_ROUNDING, WARP_STRAYS)


def test_elastic_deformation(case, monkeypatch):
    assert_bent_alike(*case, monkeypatch)


@pytest.mark.parametrize("seed", range(2, 22))
def test_control_points_lie_as_in_itk_on_any_grid(seed, monkeypatch):
    assert_bent_alike(phantom(seed, shape=(21, 18, 15 if seed % 5 else 1), channels=1), "cpu", monkeypatch)


def test_integers_are_blurred_as_integers_unless_a_step_made_them_floats():
    subject, blur = phantom(dtype=np.int16), tio.Blur((1.5, 1.5, 1.5))
    recipe = tio.Compose([tio.RandomGamma((0, 0), p=0.5), tio.RandomBlur((1.5, 1.5))])
    whole, fractional = blur(subject).t1.numpy(), blur(as_floats(copy.deepcopy(subject), ["t1"])).t1.numpy()
    rows = [row["t1"][0] for row in translated_draws(recipe, subject, count=8)]
    as_integers = [(row != whole).mean() < 1e-3 for row in rows]
    assert as_integers == [not np.allclose(row, fractional, atol=2e-3) for row in rows]
    assert set(as_integers) == {True, False}


def summary(voxels):
    """A few numbers that between them tell most changes apart."""
    voxels = voxels.astype(np.float64)
    steps = [np.abs(np.diff(voxels, axis=axis)).mean() for axis in (1, 2, 3)]
    return np.round([voxels.mean(), voxels.std(), voxels[0, 2, 3, 1], voxels[0, 5, 4, 4], *steps], 2)


@pytest.mark.parametrize(
    "step",
    [
        tio.RandomFlip((0, 2), 0.3),
        tio.RandomAffine(0.2, (0, 30), (1, 2, 3), p=0.8),
        tio.RandomElasticDeformation(5, 3, 1),
        tio.RandomAnisotropy(downsampling=(1.5, 3)),
        tio.RandomBiasField(),
        tio.RandomBlur(),
        tio.RandomNoise((-20, 40), (10, 90)),
        tio.RandomGamma(),
        tio.RandomMotion(5, 2),
        tio.RandomGhosting((2, 4)),
        tio.RandomSpike((0, 2)),
        tio.CropOrPad((7, 12, 6), location="random"),
        tio.OneOf({tio.RandomGamma(): 3, tio.Compose([tio.RandomBlur(), tio.Clamp(0)], p=0.5): 1}, p=0.7),
    ],
    ids=lambda step: step.name,
)
def test_draws_agree_in_distribution(step):
    subject = phantom(shape=(11, 9, 9), channels=1)
    ours = np.array([summary(row["t1"][0]) for row in translated_draws(step, subject, count=400)])
    theirs = np.array([summary(step(subject).t1.numpy()) for _ in range(200)])
    assert stats.ks_2samp(ours, theirs).pvalue.min() > 1e-4


def test_intensity_steps_draw_for_each_image_and_spatial_ones_for_the_subject():
    subject = phantom()
    subject.add_image(copy.deepcopy(subject.t1), "t2")
    for step, is_shared in ((tio.RandomNoise(), False), (tio.RandomBiasField(), False), (tio.RandomAffine(), True)):
        [row] = translated_draws(step, subject)
        assert np.array_equal(row["t1"][0], row["t2"][0]) == is_shared
