"""A list and a dict that fill themselves when first looked into. Most training loops never read a batch's metadata."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_LEFT_ALONE = frozenset(
    ["__class_getitem__", "__doc__", "__getattribute__", "__hash__", "__init__", "__new__", "__sizeof__", "fromkeys"]
)


class _Deferred:
    _make: Callable[[], Any] | None

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def __init_subclass__(cls) -> None:
        base = cls.__bases__[-1]
        for name in vars(base).keys() - _LEFT_ALONE:
            setattr(cls, name, _after_filling(getattr(base, name)))

    def _fill(self) -> None:
        if (make := self._make) is not None:
            type(self).__bases__[-1].__init__(self, make())  # type: ignore[misc]
            self._make = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copies and pickles are of the plain type."""
        return type(self).__bases__[-1], (self.copy(),)  # type: ignore[attr-defined]


def _after_filling(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **named: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, _Deferred):
                argument._fill()
        return method(*arguments, **named)

    return call


class DeferredList(_Deferred, list[Any]):
    def __radd__(self, other: list[Any]) -> list[Any]:
        return other + self.copy()


class DeferredDict(_Deferred, dict[Any, Any]):
    pass
