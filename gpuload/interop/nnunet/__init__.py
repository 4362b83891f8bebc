"""nnU-Net's loader, dataset and transforms in gpuload's terms. Of these modules, only this one imports no nnU-Net."""

from __future__ import annotations

from importlib import metadata

from gpuload.core.errors import SetupError

# The releases whose sampling and arithmetic gpuload repeats. Both have changed between releases, with no sign of it
# in the transforms' arguments.
KNOWN_VERSIONS = {"nnunetv2": "2.8.1", "batchgeneratorsv2": "0.3.6"}


def unknown_version() -> str | None:
    """Why gpuload cannot stand in for the installed nnU-Net's loader, if it cannot."""
    try:
        installed = {name: metadata.version(name) for name in KNOWN_VERSIONS}
    except metadata.PackageNotFoundError as error:
        raise SetupError(f"{error.name} is not installed. Install it with: pip install 'gpuload[nnunet]'") from error
    others = [
        f"{name} {known}, not {installed[name]}" for name, known in KNOWN_VERSIONS.items() if installed[name] != known
    ]
    return f"gpuload knows {', and '.join(others)}" if others else None
