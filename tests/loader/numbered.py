"""A dataset whose samples can be told by their numbers."""

import gpuload
from gpuload import transforms as T
from tests.support import volume


def numbered(count, device="cpu", transform=None, kind=gpuload.CacheDataset, **options):
    items = [{"image": volume((1, 6, 7), index), "id": index} for index in range(count)]
    quiet = {} if kind is gpuload.Dataset else {"progress": False}
    return kind(items, transform or T.RandGaussianNoised("image", 1), device=device, **quiet, **options)
