"""Covers what Dynamo takes for constant, though a script may change it."""

from __future__ import annotations

import inspect
import types
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

from gpuload.transforms.fusing.terms import Refused

_LIBRARIES = ("builtins", "gpuload", "monai", "numpy", "torch")


def require_no_memory(names: Sequence[str]) -> None:
    """Dynamo looks through `functools.cache`, at what the function would give now. `names` are those of its guards."""
    if any(".__wrapped__" in name and not name.startswith("G['__import_torch") for name in names):
        raise Refused("calls a function that remembers its results")


def guard_classes(guards: Sequence[Any], traced: Sequence[types.CodeType], scope: Mapping[str, Any]) -> None:
    """Guards each member of the user's classes that the `traced` code names. `scope` has the guards' L and G.

    Dynamo 2.13 misses a method that is replaced on its class, and 2.11 a number or text there too.
    """
    from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
    from torch._dynamo.source import AttrSource, TypeSource
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables import ConstantVariable, UserDefinedClassVariable

    names = {name for code in traced for name in (code.co_name, *code.co_names)}
    guarded, variables = {guard.name for guard in guards}, {**_get_closure_vars(), **scope}
    sources = [guard.originating_source for guard in guards if guard.create_fn_name() == "TYPE_MATCH"]
    met = InstructionTranslator.current_tx().output.variable_tracker_cache  # a class in a closure may have no guard
    sources += [source for source, found in met.items() if issubclass(type(found), UserDefinedClassVariable)]
    for given in sources:
        found = eval(given.name, variables)
        owner, source = (found, given) if isinstance(found, type) else (type(found), TypeSource(given))
        own = (vars(base) for base in owner.__mro__ if base.__module__.partition(".")[0] not in _LIBRARIES)
        for name in names & {name for members in own for name in members}:
            value, member = inspect.getattr_static(owner, name), AttrSource(source, name)
            if isinstance(value, types.FunctionType | property | staticmethod | Enum):
                install_guard(member.make_guard(GuardBuilder.ID_MATCH))
            elif ConstantVariable.is_literal(value) and not {member.name, f"{given.name}.{name}"} & guarded:
                install_guard(member.make_guard(GuardBuilder.CONSTANT_MATCH))
