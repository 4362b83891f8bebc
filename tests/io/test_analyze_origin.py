import nibabel
import numpy as np

import gpuload


def test_an_analyze_image_has_the_same_origin_at_every_read(tmp_path):
    image = nibabel.Spm2AnalyzeImage(np.ones((4, 5, 6), np.int16), None)
    image.header["origin"] = 2, 3, 4, 0, 0
    image.to_filename(path := tmp_path / "a.hdr")
    for _ in range(3):
        np.testing.assert_array_equal(gpuload.read(path).affine, nibabel.load(path).affine)
