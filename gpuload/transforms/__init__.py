"""Transforms with MONAI's names and arguments. Each has an array form, and a dict form whose name ends in d."""

from typing import Literal

from gpuload.transforms import intensity, mri, row_crops, spatial, utility
from gpuload.transforms.base import ArrayTransform, DictForm
from gpuload.transforms.compose import Compose, OneOf, RandomOrder, SomeOf
from gpuload.transforms.intensity import *  # noqa: F403
from gpuload.transforms.mri import *  # noqa: F403
from gpuload.transforms.recipes import nnunet_augmentation
from gpuload.transforms.row_crops import *  # noqa: F403
from gpuload.transforms.spatial import *  # noqa: F403
from gpuload.transforms.utility import *  # noqa: F403

__all__ = ["Compose", "OneOf", "RandomOrder", "SomeOf", "nnunet_augmentation"]
__all__ += intensity.__all__
__all__ += mri.__all__
__all__ += row_crops.__all__
__all__ += spatial.__all__
__all__ += utility.__all__

# A transform has the role of its folder, apart from these.
_OTHER_ROLES: dict[str, Literal["spatial", "intensity"] | None] = {
    **dict.fromkeys(("ClassesToIndices", "FgBgToIndices", "Transpose"), None),
    "RandSimulateLowResolution": "intensity",
    "RandBSplineDeformation": "spatial",
}
for _folder in (intensity, mri, spatial):
    for _name in _folder.__all__:
        if issubclass(_kind := getattr(_folder, _name), ArrayTransform):
            _kind.role = _OTHER_ROLES.get(_name, "spatial" if _folder is spatial else "intensity")

# MONAI also spells a dict form ...D and ...Dict.
globals().update(
    {
        name[:-1] + ending: form
        for name in __all__
        if isinstance(form := globals()[name], type) and issubclass(form, DictForm)
        for ending in ("D", "Dict")
    }
)
