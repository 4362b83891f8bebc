"""Recipes and short cuts for the tests of `wrap`."""

import monai.transforms as M

import gpuload
from tests.wrapping import BOTH, head


def augmented(*more):
    return M.Compose([*head(), M.RandCropByPosNegLabeld(BOTH, "label", 8, num_samples=2), *more])


def on_cpu(loader, **options):
    return gpuload.wrap(loader, output_device="cpu", **options)


def is_translated(loader):
    return "prefetch" not in str(loader.plan)


class Counted(M.MapTransform):
    """Adds 1, and notes what it was given."""

    def __init__(self, keys):
        super().__init__(keys)
        self.given = []

    def __call__(self, data):
        image = data["image"]
        self.given.append((type(image), image.device.type, tuple(image.shape), image.meta["filename_or_obj"]))
        return {**data, "image": image + 1}
