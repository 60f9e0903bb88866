"""The range coder under numba. Only `find_token`, `prefetch` and `bare` are written anew."""

from dataclasses import fields
from typing import Any

import numba
import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba.core import cgutils
from numba.extending import overload

from thinwire.operators.frames import coder
from thinwire.operators.frames.coder import LANES, PROBABILITY_BITS, SPARE_BOUNDS
from thinwire.operators.frames.curves import coder as curves
from thinwire.operators.native.jit import jit
from thinwire.operators.native.simd import BYTE, INDEX, INT, Vectors, intrinsic

_types: Any = numba.types
_codegen: Any = cgutils
_WORD = ir.IntType(32)
_READER = np.dtype([(field.name, np.int64) for field in fields(coder.Reader)], align=True)


def scratch(width: int) -> coder.Scratch:
    """Return room for a batch."""
    return coder.Scratch(
        np.empty(LANES, _READER), np.empty(LANES, np.uint8), np.empty(LANES * width, np.int64)
    )


def _generate_search(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Count the bounds from `row` on that come before the first to reach `value // span`."""
    vectors = Vectors(context, builder, signature, values, SPARE_BOUNDS)
    bounds, row, *numbers = vectors.arguments
    slot = builder.udiv(*(builder.trunc(number, _WORD) for number in numbers))
    item_type = bounds.type.pointee
    slots = vectors.spread(builder.trunc(slot, item_type), item_type)
    reached = builder.icmp_unsigned(
        ">=", builder.load(vectors.pointer(bounds, row), align=1), slots
    )
    return vectors.first_true(reached)


_search = intrinsic(
    lambda _, bounds, row, value, span: (INT(bounds, INT, INT, INT), _generate_search)
)


def _find_token(bounds: Any, row: Any, value: Any, span: Any) -> Any:
    """As `coder.find_token`, whose loop would end in a mispredicted branch for most codes."""
    span >>= PROBABILITY_BITS
    token = passed = _search(bounds, row, value, span)
    while passed == SPARE_BOUNDS:
        passed = _search(bounds, row + token, value, span)
        token += passed
    return token


def _generate_prefetch(context: Any, builder: Any, signature: Any, values: Any) -> None:
    """Fetch what the first two searches of a row read. A prefetch never faults."""
    bounds, row = values
    kind = ir.FunctionType(ir.VoidType(), [BYTE.as_pointer(), _WORD, _WORD, _WORD])
    fetch = _codegen.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    to_read, into_nearest_cache, as_data = _WORD(0), _WORD(3), _WORD(1)
    for offset in (-1, SPARE_BOUNDS - 1, 2 * SPARE_BOUNDS - 1):
        address = builder.gep(bounds, [builder.add(row, INDEX(offset))])
        address = builder.bitcast(address, BYTE.as_pointer())
        builder.call(fetch, [address, to_read, into_nearest_cache, as_data])


_prefetch = intrinsic(lambda _, bounds, row: (_types.void(bounds, INT), _generate_prefetch))


def _bare_type(kind: Any) -> Any:
    if isinstance(kind, _types.Array):
        if kind.layout != "C":
            raise TypeError(f"expected a contiguous array, got {kind}")
        return _types.CPointer(_types.uint8 if kind.dtype == _types.boolean else kind.dtype)
    parts = [_bare_type(part) for part in kind]
    return _types.BaseTuple.from_types(parts, getattr(kind, "instance_class", None))


def _generate_bare(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Swap arrays for pointers, for which numba counts no references and tests no index's sign."""

    def strip(kind: Any, value: Any) -> Any:
        if isinstance(kind, _types.Array):
            return context.make_array(kind)(context, builder, value).data
        parts = map(strip, kind, _codegen.unpack_tuple(builder, value))
        return context.make_tuple(builder, _bare_type(kind), list(parts))

    return strip(*signature.args, *values)


_bare = intrinsic(lambda _, flats: (_bare_type(flats)(flats), _generate_bare))

_replace: Any = overload
_INLINED = {"jit_options": {"forceinline": True}, "strict": False}
_replace(coder.find_token, **_INLINED)(lambda *_: _find_token)
_replace(coder.prefetch, **_INLINED)(lambda *_: lambda bounds, row: _prefetch(bounds, row))
_replace(coder.bare, **_INLINED)(lambda _: lambda flats: _bare(flats))

_SHARED = (coder.neighbour, coder.stir, coder.digit_shift)
_READING = (
    coder.read_opening,
    coder.take_token,
    coder.read_uniform,
    coder.widen,
    coder.repeat_first,
)
_STEPPING = (coder.find_rows, coder.read_steps, coder.take_steps, coder.step_context)
_WRITING = (coder.write_shortest, coder.carry, coder.finish)
encode = jit(coder.encode, coder.encode_frame, *_WRITING, *_SHARED)
decode = jit(coder.decode, *_READING, *_STEPPING, *_SHARED)

_CURVES = (curves.positions, curves.expect, curves.slots_below, curves.remember, *_SHARED)
encode_curves = jit(curves.encode_curves, curves.write_frame, curves.narrow, *_WRITING, *_CURVES)
decode_curves = jit(curves.decode_curves, curves.read_position, *_READING, *_CURVES)
weigh = jit(curves.weigh, *_CURVES)
follow = jit(curves.follow, *_CURVES)
