"""TorchIO's transforms become gpuload's steps. Whatever would not do the same stays as it is, in a Fallback."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torchio as tio

from gpuload import transforms as T
from gpuload.interop.torchio import artefacts, deformations, grids, values
from gpuload.interop.torchio.base import SubjectStep
from gpuload.interop.torchio.fallback import Fallback
from gpuload.interop.torchio.masks import Made, MaskFunction, is_own_function
from gpuload.interop.torchio.subjects import IMAGE_KEYS, images_of
from gpuload.transforms.arguments import require

TWINS: dict[type, type[SubjectStep]] = {
    getattr(tio, name): twin
    for module in (artefacts, deformations, grids, values)
    for name, twin in vars(module).items()
    if inspect.isclass(twin) and issubclass(twin, SubjectStep) and hasattr(tio, name)
}
# These build new images, and a new subject from the old one's attributes.
CROPS = (tio.Crop, tio.CropOrPad, tio.EnsureShapeMultiple)


def is_untouched(thing: Any) -> bool:
    """Whether it is of one of TorchIO's own classes, with none of its methods replaced."""
    kind = type(thing)
    is_torchios = getattr(tio, kind.__name__, None) is kind
    return is_torchios and not any(inspect.isroutine(getattr(kind, name, None)) for name in vars(thing))


def inner_steps(transform: Any) -> list[Any]:
    if isinstance(transform, tio.OneOf):
        return list(transform.transforms_dict)
    return list(transform.transforms) if isinstance(transform, tio.Compose) else []


def all_in(transform: Any) -> Iterator[Any]:
    yield transform
    for inner in inner_steps(transform):
        yield from all_in(inner)


def _always_repeats(transform: Any) -> bool:
    """Whether it is a preprocessing step of TorchIO's that draws nothing and calls no code of the user's."""
    if not is_untouched(transform) or not type(transform).__module__.startswith("torchio.transforms.preprocessing."):
        return False
    called = (value for value in vars(transform).values() if callable(value))
    is_all_torchios = all(getattr(value, "__module__", "").startswith("torchio.") for value in called)
    return is_all_torchios and transform.probability == 1 and getattr(transform, "location", None) != "random"


class Translator:
    def __init__(self, subjects: Sequence[tio.Subject]) -> None:
        self._subjects = subjects
        images = (image for subject in subjects for image in images_of(subject).values())
        self._has_extra_keys = any(key not in IMAGE_KEYS for image in images for key in image)
        self._may_have_new_images = False

    def step(self, transform: Any) -> Any:
        try:
            return self._translated(transform)
        except ValueError as reason:
            is_known = is_untouched(transform) and transform.keep is None
            self._may_have_new_images |= not is_known or transform.name.endswith("LabelsToImage")
            return Fallback(transform, str(reason), self._subjects, _always_repeats(transform))

    def _translated(self, transform: Any) -> Any:
        require(is_untouched(transform), "your own step, called once for each subject")
        require(transform.keep is None, "it is given keep")
        if isinstance(transform, tio.Compose | tio.OneOf):
            return self._composed(transform)
        require(not isinstance(transform, tio.Lambda), "it calls your own function")
        require(type(transform) in TWINS, "gpuload has no such transform")
        require(not (isinstance(transform, CROPS) and self._has_extra_keys), "it may drop the extra keys of an image")
        twin: Any = TWINS[type(transform)]
        given = {field.name: getattr(transform, field.name) for field in dataclasses.fields(twin)}
        function: Any = given.get("masking_method")
        if not is_own_function(function) or transform.probability < 1 or self._may_have_new_images:
            return twin(**copy.deepcopy(given))
        step = twin(**copy.deepcopy(given | {"masking_method": Made.BY_FUNCTION}))
        names = dict.fromkeys(name for subject in self._subjects for name in transform.get_images_dict(subject))
        masks: Any = MaskFunction(function, list(names), transform.name)
        return T.Compose([masks, step]) if names else step

    def _composed(self, transform: Any) -> T.Compose:
        steps = [self.step(inner) for inner in inner_steps(transform)]
        is_choice = isinstance(transform, tio.OneOf)
        whole = T.OneOf(steps, list(map(float, transform.transforms_dict.values()))) if is_choice else T.Compose(steps)
        chance = transform.probability
        return whole if chance == 1 else T.OneOf([whole, T.Compose()], [chance, 1 - chance])
