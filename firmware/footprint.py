"""How much flash and RAM an export will take, without a compiler at hand.

Sizes are those of a Cortex-M0, built by GCC with `-Os`. Data is counted. Code is estimated from
its length, and the tests hold both to what the compiler makes.
"""

import re
from typing import NamedTuple

from thinwire.firmware.frames import slot_bytes
from thinwire.firmware.source import Source

_BYTES_A_TOKEN = 0.75
_ROUTINES = {
    "": 900,
    "ARITHMETIC": 6400,
    "SINGLES": 1500,
    "FOLDS": 900,
    "ROOTS": 1400,
    "RANKS": 2000,
    "LORAWAN": 400,
}
"""What the compiler's routines, and calls of them, add: always, and for each part that is used."""
_NOT_CODE = re.compile(r"/\*.*?\*/|^#[^\n]*|\] = \{.*?\};", re.S | re.M)
"""Comments, directives and the contents of arrays."""


class Footprint(NamedTuple):
    code_bytes: int
    data_bytes: int
    state_bytes: int
    stack_bytes: int


def footprint(source: Source) -> Footprint:
    texts = (text for name, text in source.files().items() if name.endswith(".c"))
    tokens = len(re.findall(r"\w+|\S", _NOT_CODE.sub("", "".join(texts))))
    routines = sum(size for use, size in _ROUTINES.items() if not use or use in source.uses)
    code = int(tokens * _BYTES_A_TOKEN) + routines
    return Footprint(code, source.data_bytes, _state(source), _stack(source))


def _state(source: Source) -> int:
    """Add up the arrays of `tw_device`, and allow for its other fields."""
    count, uses = source.constants, source.uses
    size = {name: kind.itemsize for name, kind in source.types.items()}
    cell = (
        size["sample"] + 1 + 4 * ("COMBINE_MEAN" in uses) + 2 * size["offset"] * ("JITTER" in uses)
    )
    total = 200 + 8 * count.get("WINDOW", 0) + count["ROWS"] * (count["CHANNELS"] * cell + 4)
    optional = {
        "LORAWAN": count.get("RECEIPT_BYTES", 0),
        "HOLD": count["CHANNELS"] * (size["sample"] + 4),
        "WINDOWS": count["USED"] * (count["REACH"] * size["sample"] + 8) + 16,
        "ON_CHANGE": slot_bytes(source) + 16,
        "TRIGGER": count["WIDTH"] * size["code"] + count["FEATURES"],
    }
    return total + sum(size for use, size in optional.items() if use in uses)


def _stack(source: Source) -> int:
    """Take the deeper of the ways from a reading to the outbox, and from there to a frame."""
    count, uses, slot = source.constants, source.uses, slot_bytes(source)
    size = {name: kind.itemsize for name, kind in source.types.items()}
    folding = 400 + 88 * count["REACH"].bit_length() if "FOLDS" in uses else 200 * ("RANKS" in uses)
    encoding = source.scratch_bytes + 160 * ("ARITHMETIC" in uses)
    reading = 250 + count["CHANNELS"] * size["sample"] + count["FEATURES"] * size["real"] + slot
    reading += max(folding, encoding, 130 + slot)
    return max(reading, 470, 365 + slot + 10 * count["WIDTH"] * ("CODING_MODEL" in uses))
