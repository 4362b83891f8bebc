"""Files to arrays, and folders or tables to lists of samples."""

from gpuload.io.datalists import datalist
from gpuload.io.decathlon import load_decathlon_datalist
from gpuload.io.formats import is_image_path
from gpuload.io.reading import Source, decode, decoded_size_hint, read, revision, source_files

__all__ = [
    "Source",
    "datalist",
    "decode",
    "decoded_size_hint",
    "is_image_path",
    "load_decathlon_datalist",
    "read",
    "revision",
    "source_files",
]
