"""The private names of numba that we use. Check them before raising its cap."""

from contextlib import suppress
from typing import Any


def load_quickly(compiled: Any) -> None:
    """Spare a cached kernel numba's import of its whole compiler, and of scipy with it.

    Finished machine code needs only numba's allocator. This leans on private names, so a numba
    that lacks them loads in its own way.
    """
    with suppress(ImportError, AttributeError):
        from numba.core.runtime import nrt

        start_allocator: Any = nrt.rtsys.initialize
        store, load = compiled._cache, compiled._cache._load_overload

        def load_overload(signature: Any, context: Any) -> Any:
            start_allocator(context)
            with suppress(OSError):
                return load(signature, context)

        store.load_overload = load_overload
