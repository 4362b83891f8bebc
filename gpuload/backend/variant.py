"""The source text of one kernel."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

# The size of one launch: rows, x, y, z and the voxels that it reads. For `gather`, x counts groups and y parts.
Extent = Sequence[int]

# Every kernel has these. Any other builds on them alone, and is added where a kernel names one of its structs.
_CORE_HEADERS = ("target.h", "numbers.h", "nodes.h", "resample.h", "reduce.h", "intensity.h", "launch.h")

# NVRTC has no offsetof. It is given the same structs as the host's compiler, whose checks therefore serve both.
_CHECK_MEMBER = """#ifdef __CUDACC_RTC__
#define CHECK_MEMBER(...)
#else
#define CHECK_MEMBER(Struct, name, offset, Type) \\
  static_assert(__is_same(decltype(Struct::name), Type), "Python gives " #name " the type " #Type); \\
  static_assert(__builtin_offsetof(Struct, name) == offset, "Python gives " #name " in another order")
#endif
"""


@cache
def _headers() -> tuple[str, list[tuple[frozenset[str], str]]]:
    """The core's text, and each other header's structs and text."""
    package = Path(__file__).resolve().parents[1]
    folder = package / "kernels" if (package / "kernels").is_dir() else package.parent / "kernels"  # wheel or checkout
    texts = {path.name: path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.h"))}
    core = "".join(texts.pop(name) for name in _CORE_HEADERS)
    return core, [(frozenset(re.findall(r"\bstruct (\w+) [{:]", text)), text) for text in texts.values()]


class Variant(NamedTuple):
    """An entry point of kernels/launch.h, for a table of `row` structs and a number of buffers.

    `checks` are lines of CHECK_MEMBER, which compare Python's layout of a row with the compiler's. A GPU's blocks are
    small cubes where the kernel is `tiled`, and else whole lines.
    """

    entry: Literal["sweep", "gather"]
    row: str
    row_bytes: int
    buffers: int
    checks: str = ""
    tiled: bool = True

    def source(self) -> str:
        names = [f"b{slot}" for slot in range(self.buffers)]
        arguments = ", ".join(["i64 x, i64 y, i64 z", *(f"char* {name}" for name in names)])
        bases = f"char* const bases[] = {{{', '.join(names)}}};"
        core, others = _headers()
        used = re.findall(r"\w+", self.row)
        # Inlined, because CuPy's cache does not notice a change in an included file.
        return f"""{core}{"".join(text for structs, text in others if structs.intersection(used))}
typedef {self.row} Row;
static_assert(sizeof(Aligned<Row>) == {self.row_bytes}, "Python lays this row out differently");
{_CHECK_MEMBER}{self.checks}#ifdef __CUDACC__
extern "C" __global__ void kernel(const Row* __restrict__ table, {arguments}) {{
  {bases}
  {self.entry}((const Aligned<Row>*)table, x, y, z, bases);
}}
#else
extern "C" __attribute__((flatten)) void kernel(const Row* table, i64 rows, i64* next, {arguments}) {{
  {bases}
  {self.entry}((const Aligned<Row>*)table, rows, next, x, y, z, bases);
}}
#endif
"""
