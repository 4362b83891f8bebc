"""Files to arrays, and folders or tables to lists of samples."""

from gpuload.io.formats import is_image_path
from gpuload.io.reading import Source, decode, decoded_size_hint, read, source_files

__all__ = ["Source", "decode", "decoded_size_hint", "is_image_path", "read", "source_files"]
