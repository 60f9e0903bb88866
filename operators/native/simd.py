"""Writing vector instructions in a numba intrinsic. LLVM fits them to any processor."""

from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import extending, types
from numba.core import cgutils

BYTE, INDEX, INT = ir.IntType(8), ir.IntType(64), types.int64
intrinsic: Any = extending.intrinsic
variable: Any = cgutils.alloca_once_value


class Vectors:
    """Writes vector instructions for an intrinsic, whose arrays it sees as flat."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any, lanes: int) -> None:
        self.builder, self.lanes = builder, lanes
        self.arguments = [
            context.make_array(kind)(context, builder, value).data
            if isinstance(kind, types.Array)
            else value
            for kind, value in zip(signature.args, values, strict=True)
        ]

    def item(self, array: Any, *offsets: Any) -> Any:
        """Load the item at the sum of some offsets."""
        return self.builder.load(self._address(array, offsets))

    def pointer(self, array: Any, *offsets: Any) -> Any:
        """Point at the vector that begins at the sum of some offsets."""
        vector = ir.VectorType(array.type.pointee, self.lanes)
        return self.builder.bitcast(self._address(array, offsets), vector.as_pointer())

    def spread(self, word: Any, item_type: Any) -> Any:
        """Return a vector of items that repeats the bits of one word."""
        words = self.lanes * item_type.width // word.type.width
        first = self.builder.insert_element(zeros(word.type, words), word, INDEX(0))
        repeated = self.builder.shuffle_vector(first, first, zeros(ir.IntType(32), words))
        return self.builder.bitcast(repeated, ir.VectorType(item_type, self.lanes))

    def first_true(self, truths: Any) -> Any:
        """Return the first lane that is true, or the number of lanes."""
        bits = self.builder.bitcast(truths, ir.IntType(self.lanes))
        return self.builder.zext(self.builder.cttz(bits, ir.IntType(1)(0)), INDEX)

    def _address(self, array: Any, offsets: tuple[Any, ...]) -> Any:
        for offset in offsets:
            array = self.builder.gep(array, [self.builder.zext(offset, INDEX)])
        return array


def zeros(item_type: Any, lanes: int) -> Any:
    """Return a vector of zeros."""
    return ir.Constant(ir.VectorType(item_type, lanes), None)
