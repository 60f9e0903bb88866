"""The head of a tree model. It compares codes and never rebuilds a float."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.blocks import Partials
from thinwire.operators.models.tree_nodes import TreeNodes


@dataclass(frozen=True, eq=False)
class TreeHead(TreeNodes):
    """Trees that are scored by a compiled kernel."""

    def scores(self, stacked: Partials) -> NDArray[np.floating[Any]]:
        """Turn (width, ticks) codes into raw (outputs, ticks) scores."""
        if stacked.ndim != 2 or len(stacked) < self._width:
            raise ValueError(f"expected {self._width} columns of codes, got shape {stacked.shape}")
        add_trees = self._kernels.get(stacked.dtype) or self._kernel(stacked.dtype)
        stacked = stacked[: self._width]
        if not (stacked.flags.c_contiguous and stacked.flags.writeable):
            stacked = stacked.copy()  # Any other layout would be compiled anew.
        narrow = self.leaves.shape[1] == 1
        shape = (len(self.base), stacked.shape[1])
        sums = np.empty(shape if narrow else shape[::-1], self.leaves.dtype)
        scores = sums if narrow else sums.T
        scores[:] = self.base[:, None]
        add_trees(stacked, sums)
        if self.divisor != 1:
            sums /= sums.dtype.type(self.divisor)
        return scores

    @cached_property
    def _width(self) -> int:
        return int(self.column.max()) + 1 if len(self.column) else 0

    @cached_property
    def _kernels(self) -> dict[np.dtype[Any], Callable[[Partials, NDArray[Any]], None]]:
        return {}

    def _kernel(self, code_type: np.dtype[Any]) -> Callable[[Partials, NDArray[Any]], None]:
        # Only scoring loads numba, so that merely opening a bundle stays light.
        from thinwire.operators.models.tree_kernel import add_trees, lay_out

        if code_type not in (np.uint8, np.uint16, np.uint32):
            raise ValueError(f"expected codes as uint8, uint16 or uint32, got {code_type}")
        return self._kernels.setdefault(code_type, partial(add_trees, lay_out(self, code_type)))
