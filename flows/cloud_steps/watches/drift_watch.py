"""Watching a fleet's frames for drift, and judging a replay's."""

from collections.abc import Mapping, Sequence
from typing import Any

from thinwire.bundle.bundle import Bundle
from thinwire.flows.cloud_steps.catalogue import Catalogue, Checked, ModelVersion
from thinwire.operators.frames.drift import Expected, Growth
from thinwire.operators.frames.header import Header
from thinwire.runtime.counters import Counters

_WHOLE_BATCH = 4
_MOST_STRIDE = 61
"""A prime, so that it does not fall in step with the order in which sites send."""


class DriftWatch:
    """Follows each node of each site under the newest bundle that it has sent frames of."""

    def __init__(
        self, catalogue: Catalogue, counters: Counters, most_stride: int = _MOST_STRIDE
    ) -> None:
        self._most_stride = most_stride
        self._catalogue = catalogue
        self._counters = counters
        self._expected: dict[tuple[str, str], Expected | None] = {}
        self._followed: dict[tuple[str, str], tuple[ModelVersion, Growth | None]] = {}
        self._turn = 0
        self._due: set[tuple[str, str]] = set()
        counters.levels["refresh_due"] = 0

    def add(self, frames: Sequence[Checked]) -> None:
        """Take a batch of frames, and look at a few."""
        stride = min(len(frames) // _WHOLE_BATCH | 1, self._most_stride)
        self._turn += 1
        for frame in frames[self._turn % stride :: stride]:
            self._take(frame, stride)

    def figures(self, site: str, node: str) -> dict[str, Any]:
        """Return a node's `size_ratio` and `refresh_due`. Either is None while it is not known."""
        growth = self._followed.get((site, node), (None, None))[1]
        if growth is None:
            return {"size_ratio": None, "refresh_due": False}
        is_unclear = growth.is_suspect and not growth.is_due
        return {"size_ratio": growth.ratio, "refresh_due": None if is_unclear else growth.is_due}

    def _take(self, checked: Checked, stride: int) -> None:
        site, version, slot, frame, header, _ = checked
        key = (site, node := self._catalogue.bundle(version[1]).inputs[slot].name)
        followed, growth = self._followed.get(key, (None, None))
        if followed != version:
            if followed and followed[0] > version[0]:
                return
            expected = self._expected_of(version[1], node)
            growth = Growth(expected) if expected else None
            self._followed[key] = (version, growth)
        if growth:
            growth.add(Header._make(header), len(frame), stride)
        if growth and growth.is_due:
            self._due.add(key)
            self._counters.warn(
                "drift",
                f"{site}/{node}: a refresh is due: frames are {growth.ratio:.1f} times the size "
                f"that bundle {version[1]} expects (nodes in this state: {len(self._due)}). Check "
                "the sensor, or record its readings and run `thinwire refresh`",
            )
        else:
            self._due.discard(key)
        self._counters.levels["refresh_due"] = len(self._due)

    def _expected_of(self, bundle_id: str, node: str) -> Expected | None:
        if (bundle_id, node) not in self._expected:
            self._expected[bundle_id, node] = _expected(self._catalogue.bundle(bundle_id), node)
        return self._expected[bundle_id, node]


def judge_links(bundle: Bundle, links: Sequence[Mapping[str, Any]]) -> dict[str, Any] | None:
    """Return the verdict on a replay's most grown link, or None if no link can show drift."""
    verdicts = [
        (*expected.judge(link["frames"], link["ticks"], link["body_bytes"]), link["node"])
        for link in links
        if (expected := _expected(bundle, link["node"]))
    ]
    if not verdicts:
        return None
    ratio, is_due, node = max(verdicts, key=lambda verdict: verdict[0])
    return {"node": node, "size_ratio": ratio, "refresh_due": is_due}


def _expected(bundle: Bundle, node: str) -> Expected | None:
    return Expected.of(bundle.cloud.report, node, bundle.pipeline.hop_ns)
