"""Lets TorchDynamo read a step's functions, and asks its guards which reading serves a sample.

Dynamo is given empty tensors and never the user's voxels. The "compiled" function that it gets back computes nothing:
it reports which graph was chosen, and with what inputs.
"""

from __future__ import annotations

import dis
import os
import random
import re
import sys
import threading
import types
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gpuload.primitives.items import Key
from gpuload.transforms.bodies import Call
from gpuload.transforms.fusing.guards import guard_classes, require_no_memory
from gpuload.transforms.fusing.numpy_rules import ByNumPysRules
from gpuload.transforms.fusing.terms import Refused

# Stand-ins lack these, so a function that asks for them could take another branch than it does on a real image.
_UNSEEN = frozenset(
    [
        "MetaTensor",
        "__class__",
        "__dict__",
        "affine",
        "applied_operations",
        "data_ptr",
        "get_device",
        "is_contiguous",
        "is_cpu",
        "is_cuda",
        "meta",
        "pixdim",
        "storage_offset",
        "stride",
    ]
)
_LOOKS_INSIDE = frozenset(["dir", "getattr", "hasattr", "id", "repr", "type", "vars"])
# These differ from thread to thread, and no formula depends on them.
_THREAD_GUARDS = ("DEFAULT_DEVICE", "DETERMINISTIC_ALGORITHMS", "GLOBAL_STATE", "GRAD_MODE", "TORCH_FUNCTION_STATE")
_TORCH = os.path.dirname(torch.__file__) + os.sep


class _NotRead(Exception):
    """No reading serves the arguments. Without this, the user's function would now be called on empty tensors."""


def _entry(calls: Sequence[Any], keys: Sequence[Key], listed: Sequence[Any], are_arrays: Sequence[bool]) -> Any:
    """What Dynamo traces. The tensors that `are_arrays` stand for NumPy arrays."""
    if not torch.compiler.is_dynamo_compiling():
        raise _NotRead
    values = {key: listed[place].numpy() if are_arrays[place] else listed[place] for place, key in enumerate(keys)}
    for function, key, target, is_kept, on_item in calls:
        if on_item:
            values = function(values)
        elif is_kept:
            values[target] = function(values[key])
        else:
            function(values[key])
    return values, torch.zeros((), device="cpu")  # so that there is a graph, even if the functions compute nothing


class Example(NamedTuple):
    """The arguments of `_entry`."""

    calls: tuple[Call, ...]
    keys: tuple[Key, ...]
    listed: tuple[Any, ...]
    are_arrays: tuple[bool, ...]


@dataclass(eq=False)
class Reading:
    """A graph of ATen's operators with no writes but those into its inputs, at its end.

    `looked_at` are the places of the values that its guards test. `results` stand for the graph's results.
    """

    module: torch.fx.GraphModule
    looked_at: frozenset[int]
    results: list[torch.Tensor]

    @property
    def writes_in_place(self) -> bool:
        return bool(self.module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default))


class Match(NamedTuple):
    """The reading whose guards an example passed, the inputs of its graph, and what the functions return."""

    reading: Reading
    inputs: tuple[Any, ...]
    returned: Any


def _require_blind(guards: Sequence[str], traced: Sequence[types.CodeType]) -> None:
    """Refuses code that could tell a stand-in from the real image."""
    builtins = {name.rpartition("['")[2].removesuffix("']") for name in guards if "__builtins" in name}
    for code in traced:
        names = {*code.co_names, *(text for text in code.co_consts if text == "MetaTensor")}
        names -= {"__class__"} if "__name__" in names else set()  # for a message, as in MONAI's key_iterator
        if asked := names & (_UNSEEN | (_LOOKS_INSIDE & builtins)):
            raise Refused(f"asks for more than an image's values, with {min(asked)}")
        if "isinstance" in names and not names & {"Tensor", "ndarray"}:
            raise Refused("asks for more than an image's values, with isinstance")


def _require_sound_searches(traced: Sequence[types.CodeType]) -> None:
    """Dynamo 2.13 takes `7 in values` for False, with no guard, wherever the values are sizes or numbers that vary."""
    own = [code for code in traced if code.co_name != "key_iterator"]  # MONAI's, which searches a dict
    if any(dis.opmap["CONTAINS_OP"] in code.co_code[::2] for code in own):
        has_sizes = any({"shape", "size"}.intersection(code.co_names) for code in own)
        if has_sizes or not torch._dynamo.config.specialize_int:
            raise Refused("uses both `in` and an image's shape, which TorchDynamo may misread")


def _require_own_globals(calls: Sequence[Call], guards: Sequence[str] = ()) -> None:
    """Dynamo imports the module that a function names, and watches the globals there. Those of code that was run by
    `exec` lie elsewhere."""
    for call in calls:
        function = getattr(call.function, "func", call.function)
        own = getattr(function, "__globals__", None) or getattr(type(function).__call__, "__globals__", {})
        if (module := own.get("__name__")) is None:
            continue
        alias = f"__import_{module.replace('.', '_dot_')}"
        is_watched = any(f"G['{alias}']" in name for name in guards)
        if module not in sys.modules or (is_watched and vars(globals()[alias]) is not own):
            raise Refused("has globals that are not those of a module")


def _require_private(inputs: Sequence[Any]) -> None:
    """Refuses arrays in memory that processes share, since even workers that persist see a change in those."""
    addresses = [value.data_ptr() for value in inputs if type(value) is torch.Tensor]
    for start, end in re.findall(r"^(\w+)-(\w+) ...s", Path("/proc/self/maps").read_text("latin-1"), re.MULTILINE):
        if any(int(start, 16) <= address < int(end, 16) for address in addresses):
            raise Refused("uses a tensor in shared memory")


def _in_aten(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """ATen has one name for the many spellings of an operation, NumPy's among them, and resolves writes into views."""
    from torch.fx.experimental.proxy_tensor import make_fx

    for node in module.graph.nodes:
        name = getattr(node.target, "__name__", "")
        # A switch of torch's modes would take effect now, and leave no trace in the new graph.
        has_no_result = node.op == "call_function" and node.meta.get("example_value") is None
        if has_no_result and name.startswith(("_", "set_")) and not re.search("assert|check", name):
            raise Refused(f"calls {name}")
    examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    with torch._guards.TracingContext.get().fake_mode:  # type: ignore[union-attr]
        run = torch.func.functionalize(lambda *inputs: ByNumPysRules(module).run(*inputs))
        return make_fx(run, tracing_mode="symbolic")(*examples)


def _refusal(error: BaseException) -> Refused:
    """Dynamo's messages run to many lines, and are about compiling."""
    cause = getattr(error, "inner_exception", error)
    if isinstance(cause, Refused):
        return cause
    message, _, stack = str(cause).partition("from user code")
    lines = re.findall(r'File ".*", line \d+, in .*\n +(.*)', stack)[1:]  # the first is in `_entry`
    where = f", in `{lines[-1].strip()[:80]}`" if lines else ""
    if "side effects happened" in message:
        # The last name on the way to the first thing that it changes, as in "G['__import_script'].calls".
        names = re.findall(r"(?:\['|\.)([a-zA-Z]\w*)", message.partition("double check")[2].partition('", ')[0])
        is_named = len(names) > ("L['calls']" in message) and names[-1] not in ("cell_contents", "function")
        return Refused(f"has a side effect: it changes {names[-1] if is_named else 'a variable outside it'}")
    if re.search(r"[Rr]andom|\brand", message):
        return Refused(f"draws random numbers{where}")
    if re.search(r"[Dd]ata.dependent", message):
        return Refused(f"branches on values{where}")
    if named := re.search(r"Explanation: [^`\n]*`(?:<unknown module>\.)?([\w.]*\w)", message):
        return Refused(f"uses {named[1]}, which TorchDynamo cannot follow{where}")
    headline = message.strip().partition("\n")[0]
    return Refused(f"does what TorchDynamo cannot follow{where} ({headline[:80]})")


class Reader:
    """The readings of one step. `read` belongs on the training loop's thread, since Dynamo saves torch's random
    state and puts it back. `match` is safe anywhere, and never runs the user's code."""

    def __init__(self) -> None:
        import torch._dynamo

        # Dynamo keeps its readings with the code object, so each step needs its own.
        entry = types.FunctionType(_entry.__code__.replace(), globals())
        self._compiled = torch.compile(entry, backend=self._backend, fullgraph=True, dynamic=True)
        self._known = torch._dynamo.run(entry)
        self._lock = threading.RLock()
        self._example = Example((), (), (), ())
        self._chosen: tuple[Reading, tuple[Any, ...]] | None = None

    def _backend(self, module: torch.fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        context = torch._guards.TracingContext.get()
        guards = context.guards_context.dynamo_guards
        names = [guard.name for guard in guards]
        traced = [code for code in context.traced_code if not code.co_filename.startswith((__file__, _TORCH))]
        _require_blind(names, traced)
        _require_sound_searches(traced)
        _require_own_globals(self._example.calls, names)
        require_no_memory(names)
        guard_classes(list(guards), traced, {"L": self._example._asdict(), "G": globals()})
        for guard in list(guards):
            if guard.create_fn_name() in _THREAD_GUARDS:
                guards.inner.discard(guard)
        places = frozenset(int(place) for name in names for place in re.findall(r"L\['listed'\]\[(\d+)\]", name))
        results = [torch.zeros(1, device="cpu") for _ in module.graph.output_node().args[0]]  # type: ignore[union-attr]
        reading = Reading(_in_aten(module), places, results)

        def report(*inputs: Any) -> list[torch.Tensor]:
            self._chosen = reading, inputs
            return results

        return report

    def _through(self, function: Callable[..., Any], example: Example) -> Match:
        # The guards on tensors depend on this mode, which the training loop may have set on its own thread.
        with self._lock, torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            returned, _ = function(*example)
            assert self._chosen is not None
            return Match(*self._chosen, returned)

    def match(self, example: Example) -> Match | None:
        try:
            return self._through(self._known, example)
        except _NotRead:
            return None

    def read(self, example: Example) -> Match:
        """Numbers stay inputs of the graph where they can, so that a change in one needs no new reading."""
        self._example = example
        _require_own_globals(example.calls)
        try:
            return self._read(example, fixes_numbers=False)
        except Refused:
            return self._read(example, fixes_numbers=True)

    def _read(self, example: Example, fixes_numbers: bool) -> Match:
        import torch.fx.experimental._config as shapes

        options = {
            "capture_dynamic_output_shape_ops": True,
            "capture_scalar_outputs": True,
            "recompile_limit": 256,  # the step gives up long before
            "replay_side_effects": True,
            "side_effect_replay_policy": "error",
            "skip_guards_on_constant_func_defaults": False,
            "specialize_float": fixes_numbers,
            "specialize_int": fixes_numbers,
            "suppress_errors": False,
        }
        before = random.getstate()
        try:
            with (
                torch._dynamo.config.patch(options),
                shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
                warnings.catch_warnings(action="ignore"),
                torch.no_grad(),
            ):
                match = self._through(self._compiled, example)
        except _NotRead:
            raise Refused("cannot be read while TorchDynamo is switched off") from None
        except Exception as error:
            raise _refusal(error) from None
        if random.getstate() != before:  # Dynamo leaves some draws out of the graph, and makes them before it
            random.setstate(before)
            raise Refused("draws random numbers, with Python's random")
        _require_private(match.inputs)
        return match
