"""Refuses a saved XGBoost model that the installed library would misread, or crash on.

XGBoost loads any version's file without complaint, so the bytes are looked at first. They may be
JSON or UBJ, which is also what a pickled booster holds.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from thinwire.operators.errors import UserError

_NEWEST_KNOWN = (3, 5)
"""Up to this version, plain trees mean the same to every version that thinwire allows."""
_VECTOR_LEAVES_CHANGED = (3, 2)

_JSON_VERSION = re.compile(rb'"version"\s*:\s*\[\s*(\d+)\s*,\s*(\d+)')
_UBJ_VERSION = re.compile(rb"\x07version\[(?:#L\0{7}\x03)?i(.)i(.)", re.DOTALL)
_VECTOR_LEAVES = re.compile(rb'size_leaf_vector(?:"\s*:\s*"|SL\0{7}.)(?:[2-9]|1\d)', re.DOTALL)
_CHANGED = {
    "dart weights": re.compile(rb"weight_drop"),
    "Poisson objective": re.compile(
        rb"count:poisson(?!.{0,40}poisson_regression_param)", re.DOTALL
    ),
    "multi-output trees": _VECTOR_LEAVES,
    "categorical splits": re.compile(rb'categories_nodes(?:"\s*:\s*\[\s*\d|\[\$.#L(?!\0{8}))'),
}


def require_readable(content: bytes | bytearray, installed: str) -> None:
    """Raise `UserError` unless XGBoost of the version `installed` reads a model as it was meant."""
    versions = [(int(major), int(minor)) for major, minor in _JSON_VERSION.findall(content)]
    versions += [(ord(major), ord(minor)) for major, minor in _UBJ_VERSION.findall(content)]
    if not versions:
        return
    saved, here = versions[-1], tuple(map(int, installed.split(".")[:2]))
    name = "{}.{}".format(*saved)
    if saved > here:
        changed = [what for what, pattern in _CHANGED.items() if pattern.search(content)]
        if changed or saved > _NEWEST_KNOWN:
            raise UserError(
                f"XGBoost {name} saved this model, and the installed {installed} may misread its "
                f"{changed[0] if changed else 'format'}. Install XGBoost {name} or later, which "
                f"may need a later Python or thinwire, or train the model again with {installed}."
            )
    elif saved < _VECTOR_LEAVES_CHANGED <= here and _VECTOR_LEAVES.search(content):
        raise UserError(
            f"XGBoost {name} saved this model, and the installed {installed} would crash on its "
            'multi-output trees. Split it with "xgboost<3.2" installed, or train the model again.'
        )


@contextmanager
def checking_boosters() -> Iterator[None]:
    """Check each booster that is unpickled inside, however it is nested or compressed."""
    if find_spec("xgboost") is None:
        yield
        return
    import xgboost

    booster: Any = xgboost.Booster
    load = booster.__setstate__

    def checked(self: Any, state: dict[str, Any]) -> None:
        require_readable(state.get("handle") or b"", xgboost.__version__)
        load(self, state)

    booster.__setstate__ = checked
    try:
        yield
    finally:
        booster.__setstate__ = load
