"""Compiling kernels with numba, which is imported only once something asks for it."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

Kernel = TypeVar("Kernel", bound=Callable[..., Any])


def jit(kernel: Kernel, *callees: Callable[..., Any]) -> Kernel:
    """Return `kernel` compiled, together with the plain functions that it calls.

    Machine code is cached beside the source or, where that is read-only, in the user's cache
    folder. It goes stale only with the kernel's own file, so keep the callees in that file.
    """
    return cast(Kernel, _compile(kernel, callees))


@cache
def _compile(kernel: Callable[..., Any], callees: tuple[Callable[..., Any], ...]) -> Any:
    import numba

    for callee in callees:
        _register(callee)
    try:
        return numba.njit(kernel, cache=True, nogil=True, error_model="numpy")
    except RuntimeError:  # No folder is writable, so every start compiles.
        return numba.njit(kernel, nogil=True, error_model="numpy")


@cache
def _register(callee: Callable[..., Any]) -> None:
    from numba.extending import register_jitable

    cast(Any, register_jitable)(error_model="numpy", forceinline=True)(callee)
