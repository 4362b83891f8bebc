"""Writes image files with each format's own library, for the tests and benchmarks of reading."""

from pathlib import Path

import nibabel
import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import encaps, uid

# Rotated about two axes, with three different spacings, so that no swap or flip of axes goes unnoticed.
OBLIQUE = np.array([[0.48, -1.2, 0.72, 10], [0.64, 0.9, 0.96, -20], [-0.6, 0, 1.6, 30], [0, 0, 0, 1]])
OBLIQUE[:3, :3] = OBLIQUE[:3, :3] / np.linalg.norm(OBLIQUE[:3, :3], axis=0) * [0.8, 1.5, 2.5]
TO_LPS = np.diag([-1.0, -1, 1, 1])
PATIENT = "Doe^Jane"


def noise(shape, dtype=np.int16, seed=0, high=100):
    return np.random.default_rng(seed).integers(0, high, shape).astype(dtype)


def write_nifti(path, voxels, affine=OBLIQUE, *, kind=nibabel.Nifti1Image, scaling=None):
    image = kind(voxels, affine, dtype=voxels.dtype)
    if scaling:
        image.header.set_slope_inter(*scaling)
    nibabel.save(image, path)
    return path


def write_itk(path, voxels, affine=OBLIQUE, *, compress=False, vector=False):
    """`voxels` is (x, y[, z]), after a first axis of components if `vector`."""
    image = sitk.GetImageFromArray(voxels.T, isVector=vector)
    rank = image.GetDimension()
    lps = TO_LPS @ affine
    spacing = np.linalg.norm(lps[:rank, :rank], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((lps[:rank, :rank] / spacing).ravel().tolist())
    image.SetOrigin(lps[:rank, 3].tolist())
    sitk.WriteImage(image, str(path), useCompression=compress)
    return path


def dicom_slice(pixels, affine=OBLIQUE, index=0, **tags):
    """A CT slice of `pixels` (row, column[, colour]) at `index` along the third axis of `affine`."""
    lps = TO_LPS @ affine
    spacing = np.linalg.norm(lps[:3, :2], axis=0)
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.Modality = uid.CTImageStorage, "CT"
    dataset.StudyInstanceUID, dataset.SeriesInstanceUID = "1.2.3", "1.2.3.4"
    dataset.ImageType = ["ORIGINAL", "PRIMARY", "AXIAL"]
    dataset.PatientName = PATIENT
    dataset.InstanceNumber = int(index) + 1
    dataset.ImagePositionPatient = (lps @ [0, 0, index, 1])[:3].round(6).tolist()
    dataset.ImageOrientationPatient = (lps[:3, :2] / spacing).T.ravel().round(8).tolist()
    dataset.PixelSpacing = spacing[::-1].round(6).tolist()
    colour = tags.pop("PhotometricInterpretation", "MONOCHROME2")
    dataset.set_pixel_data(np.ascontiguousarray(pixels), colour, 8 * pixels.itemsize)
    for keyword, value in tags.items():
        setattr(dataset, keyword, value)
    return dataset


def save_dicom(path, dataset, syntax=None, frames=None):
    """`frames` are the encoded pixels of a compressed `syntax`."""
    if syntax:
        dataset.file_meta.TransferSyntaxUID = syntax
    if frames:
        dataset.PixelData = encaps.encapsulate(frames)
        dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_series(folder, voxels, affine=OBLIQUE, *, prefix="IM", syntax=None, encode=None, **tags):
    """`voxels` is (column, row, slice). Each of `tags` is a value, or a function of the slice's index."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for index, pixels in enumerate(voxels.T):
        own = {keyword: value(index) if callable(value) else value for keyword, value in tags.items()}
        frames = [encode(np.ascontiguousarray(pixels))] if encode else None
        save_dicom(Path(folder) / f"{prefix}{index}", dicom_slice(pixels, affine, index, **own), syntax, frames)
    return folder
