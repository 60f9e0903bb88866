"""Learning how a model treats a feature by trying one value from each of its intervals."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.blocks import Floats, Ints


def trial_values(edges: Floats) -> Floats:
    """Return a missing value, and then one value in each interval between `edges`."""
    last = np.nextafter(edges[-1], np.inf) if len(edges) else 0.0
    return np.concatenate([[np.nan], edges, [last]])


def share_codes(edges: Floats, effects: NDArray[Any]) -> tuple[Floats, Ints, Ints]:
    """Give one code to all trials with the same row of `effects`, starting with missing as 0.

    Return the edges that still matter, the code of each interval, and a trial for each code.
    """
    seen: dict[bytes, int] = {}
    codes = np.array([seen.setdefault(row.tobytes(), len(seen)) for row in effects])
    changes = np.diff(codes[1:]) != 0
    return edges[changes], codes[1:][[*changes, True]], np.unique(codes, return_index=True)[1]
