"""A list that fills itself when first looked into. Most training loops never read a batch's `applied_operations`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_LEFT_ALONE = ("__class_getitem__", "__doc__", "__getattribute__", "__hash__", "__init__", "__new__", "__sizeof__")


class DeferredList(list[Any]):
    """Code in C reads a subclass of list through its methods, unlike one of dict, and so sees it filled too."""

    __slots__ = ("_make",)

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make: Callable[[], Any] | None = make

    def _fill(self) -> None:
        if (make := self._make) is not None:
            list.__init__(self, make())
            self._make = None

    def __radd__(self, other: list[Any]) -> list[Any]:
        return other + self.copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copies and pickles are plain lists."""
        return list, (self.copy(),)


def _after_filling(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **named: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, DeferredList):
                argument._fill()
        return method(*arguments, **named)

    return call


for _name in vars(list).keys() - _LEFT_ALONE:
    setattr(DeferredList, _name, _after_filling(getattr(list, _name)))
