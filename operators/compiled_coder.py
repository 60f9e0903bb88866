"""The range coder under numba. Only its search for a token is written anew, as a vector."""

from typing import Any

from numba.extending import overload

from thinwire.operators import coder
from thinwire.operators.coder import SPARE_BOUNDS
from thinwire.operators.jit import jit
from thinwire.operators.vectors import INT, Vectors, intrinsic


def _generate_search(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Count the bounds from `row` on that come before the first to reach `slot`."""
    vectors = Vectors(context, builder, signature, values, SPARE_BOUNDS)
    bounds, row, slot = vectors.arguments
    item_type = bounds.type.pointee
    slots = vectors.spread(builder.trunc(slot, item_type), item_type)
    reached = builder.icmp_unsigned(
        ">=", builder.load(vectors.pointer(bounds, row), align=1), slots
    )
    return vectors.first_true(reached)


_search = intrinsic(lambda _, bounds, row, slot: (INT(bounds, INT, INT), _generate_search))


def _find_token(bounds: Any, row: Any, slot: Any) -> Any:
    """As `coder.find_token`, whose loop would end in a mispredicted branch for most codes."""
    token = passed = _search(bounds, row, slot)
    while passed == SPARE_BOUNDS:
        passed = _search(bounds, row + token, slot)
        token += passed
    return token


_replace: Any = overload
_replace(coder.find_token, jit_options={"forceinline": True}, strict=False)(lambda *_: _find_token)

_SHARED = (coder.neighbour, coder.stir, coder.digit_shift)
encode = jit(coder.encode, coder.encode_frame, coder.carry, *_SHARED)
decode = jit(coder.decode, coder.decode_frame, *_SHARED)
