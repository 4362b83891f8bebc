"""A GPU-native data loader for medical imaging."""

from gpuload import transforms
from gpuload.core.errors import DamagedFileError, DataError, SetupError
from gpuload.core.image import Image
from gpuload.datasets.dataset import CacheDataset, Dataset
from gpuload.datasets.partition import partition_dataset
from gpuload.datasets.persistent import LMDBDataset, PersistentDataset
from gpuload.datasets.public import DecathlonDataset, MedMNISTDataset, MedNISTDataset
from gpuload.interop.adapters import adopt
from gpuload.io import datalist, load_decathlon_datalist, read
from gpuload.loader.collate import list_data_collate, pad_list_data_collate
from gpuload.loader.loader import DataLoader
from gpuload.loader.seeding import set_determinism
from gpuload.loader.wrap import wrap
from gpuload.primitives.tags import metadata
from gpuload.profiling import profile
from gpuload.tools.restore import restore
from gpuload.tools.verify import verify
from gpuload.transforms.compose import register_translator
from gpuload.transforms.own import batched, deterministic

register_translator(adopt)


def __getattr__(name: str) -> object:
    """Imports `gpuload.nnunet` at its first use, so that nobody else pays for it."""
    if name != "nnunet":
        raise AttributeError(f"module 'gpuload' has no attribute {name!r}")
    import gpuload.nnunet

    return gpuload.nnunet


__all__ = [
    "CacheDataset",
    "DamagedFileError",
    "DataError",
    "DataLoader",
    "Dataset",
    "DecathlonDataset",
    "Image",
    "LMDBDataset",
    "MedMNISTDataset",
    "MedNISTDataset",
    "PersistentDataset",
    "SetupError",
    "batched",
    "datalist",
    "deterministic",
    "list_data_collate",
    "load_decathlon_datalist",
    "metadata",
    "pad_list_data_collate",
    "partition_dataset",
    "profile",
    "read",
    "restore",
    "set_determinism",
    "transforms",
    "verify",
    "wrap",
]
