"""A kernel gets each header that defines a name in its row's type, so a name may stand in only one of them."""

import re
from collections import Counter
from pathlib import Path

HEADERS = Path(__file__).resolve().parents[2] / "kernels"


def test_no_two_headers_define_the_same_struct():
    # Nested structs are indented, and cannot clash.
    outermost = re.compile(r"^(?:template <.*> )?struct (\w+) [{:]", re.MULTILINE)
    texts = [path.read_text(encoding="utf-8") for path in HEADERS.glob("*.h")]
    headers_with = Counter(name for text in texts for name in set(outermost.findall(text)))
    assert {"HalfSpectrum", "LowPass"} <= headers_with.keys()
    assert [name for name, count in headers_with.items() if count > 1] == []
