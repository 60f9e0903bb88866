"""The C that turns readings into ticks and features."""

from math import gcd, lcm
from typing import Any

import numpy as np

from thinwire.bundle.bundle import Part
from thinwire.bundle.pipeline import SECOND_NS, Pipeline
from thinwire.firmware.source import Source, narrowest
from thinwire.operators.errors import UserError
from thinwire.operators.features.channels import Channel
from thinwire.operators.features.spec import Feature, used_channels

MILLISECOND_NS = 10**6
_FOR_EVER = 2**32 - 1
_LEAST_JUMP_NS = 10 * SECOND_NS

_KINDS = {
    "value": "",
    "diff": "",
    **dict.fromkeys(("sample", "count", "min", "max", "peak_to_peak", "last"), ""),
    "zero_crossings": "",
    **dict.fromkeys(("median", "percentile"), "RANKS"),
    **dict.fromkeys(("sum", "mean", "slope"), "FOLDS"),
    **dict.fromkeys(("rms", "crest_factor"), "FOLDS ROOTS"),
    "var": "FOLDS MOMENTS SQUARES",
    "std": "FOLDS MOMENTS SQUARES ROOTS",
    **dict.fromkeys(("skewness", "kurtosis"), "FOLDS MOMENTS HIGHER_MOMENTS ROOTS"),
}
"""The kinds of feature that C computes exactly, each with the parts that it needs. Those after the
first two are statistics of a window."""
_STANDARDISING = "STANDARDISING FOLDS MEAN MOMENTS SQUARES ROOTS"
KIND_NAMES = {kind: f"TW_{kind.upper()}" for kind in _KINDS}


def add_features(source: Source, part: Part, pipeline: Pipeline) -> None:
    """Add the clock, ticks and features, and choose the type of a feature: `tw_real`."""
    if pipeline.step_ns < MILLISECOND_NS:
        raise UserError(
            "a board gives its time in milliseconds, so `step` must be at least 1ms. Lengthen it, "
            'and let a faster channel `combine` its readings with "mean" or "max".'
        )
    is_computed = _add_ticks(source, part.channels, pipeline)
    is_double = _add_rows(source, part, pipeline) or is_computed
    source.use(DOUBLE=is_double, ARITHMETIC=is_double)
    source.types |= {
        "sample": np.dtype(np.float64 if is_computed else np.float32),
        "real": np.dtype(np.float64 if is_double else np.float32),
        "key": np.dtype(np.int64 if is_double else np.int32),
    }
    source.constants["KEY_MAX"] = int(np.iinfo(source.types["key"]).max)
    if "RANKS" in source.uses:
        source.add("tw_ranks.c")


def _add_ticks(source: Source, channels: tuple[Channel, ...], pipeline: Pipeline) -> bool:
    """Return whether a channel's values can be other than the float32 that it read."""
    unit_ns = gcd(pipeline.step_ns, MILLISECOND_NS)
    jittery = [not (it.hold_ticks or it.interpolate_ticks) for it in channels]
    gap = max(max(it.interpolate_ticks for it in channels), any(jittery))
    ahead = max(it.median_ticks // 2 for it in channels)
    combining = {it.combine for it in channels}
    is_ruled = not all(jittery) or ahead or combining != {"latest"}
    source.use(
        CHANNEL_RULES=is_ruled,
        COMBINE_MEAN="mean" in combining,
        COMBINE_MAX="max" in combining,
        MEDIAN_FILTER=ahead,
        RANKS=ahead,
        FILLS=gap,
        JITTER=any(jittery),
        INTERPOLATION=any(it.interpolate_ticks for it in channels),
        HOLD=any(it.hold_ticks for it in channels),
    )
    source.constants |= {
        "CHANNELS": len(channels),
        "UNITS": MILLISECOND_NS // unit_ns,
        "STEP": pipeline.step_ns // unit_ns,
        "LATENESS_MS": pipeline.lateness_ns // MILLISECOND_NS,
        "JUMP_MS": max(_LEAST_JUMP_NS, 3 * pipeline.step_ns) // MILLISECOND_NS,
        "AHEAD": ahead,
        "ROWS": 2 * (ahead + gap) + 1,
    }
    offset = narrowest([source.constants["STEP"]]).dtype
    source.types["offset"] = np.dtype(np.int64) if offset.itemsize == 8 else offset
    rules = [
        (
            (min(it.hold_ticks, _FOR_EVER), it.median_ticks // 2, it.interpolate_ticks, combine),
            it.name,
        )
        for it in channels
        for combine in [it.combine.upper()]
    ]
    source.add("tw_device.c")
    source.add("tw_ticks.c", rules=source.rows(rules, 12) if is_ruled else "")
    return bool(source.uses & {"COMBINE_MEAN", "MEDIAN_FILTER", "INTERPOLATION"})


def _add_rows(source: Source, part: Part, pipeline: Pipeline) -> bool:
    """Return whether a feature can be other than a value of its channel."""
    features, hop = part.features, pipeline.features.hop_ticks
    names, used = [it.name for it in part.channels], used_channels(part.channels, features)
    columns = [used.index(str(it.channel)) for it in features]
    # Python rounds the reach up like this, and whether a channel lacks depends on it.
    grain = lcm(*{gcd(it.length_ticks, hop) for it in features})
    reach = -(-max(it.reach_ticks for it in features) // grain) * grain
    source.constants |= {"USED": len(used), "FEATURES": len(features), "HOP": hop, "REACH": reach}
    arrays: dict[str, Any] = {"used": narrowest([names.index(it) for it in used])}
    is_computed = any(it.kind != "value" or (it.centre, it.spread) != (0, 1) for it in features)
    specs = ""
    if is_computed or hop > 1 or reach > 1:
        source.constants["HOP_OFFSET"] = pipeline.features.offset_ticks
        source.types["length"] = narrowest([max(reach, *(it.min_count for it in features))]).dtype
        specs = _specs(source, features, columns, pipeline)
    elif columns != list(range(len(used))):
        source.use(REORDERING=True)
        arrays["columns"] = narrowest(columns)
    source.use(SELECTION=specs or [it.channel for it in features] != names)
    data = source.declare(arrays) if "SELECTION" in source.uses else ""
    source.add("tw_features.c", data=data, specs=specs)
    return is_computed


def _specs(
    source: Source, features: tuple[Feature, ...], columns: list[int], pipeline: Pipeline
) -> str:
    for feature in features:
        if feature.kind not in _KINDS:
            raise UserError(
                f'C cannot compute the feature "{feature.name}" exactly as Python does. Make the '
                f"bundle again without `{feature.kind}` features on this device. `zero_crossings` "
                "and `std` often say as much as a band."
            )
        source.uses |= {feature.kind.upper(), *_KINDS[feature.kind].split()}
    statistics = [it for it in features if it.kind not in ("value", "diff")]
    if any(it.per_window for it in statistics):
        source.uses |= set(_STANDARDISING.split())
    if statistics:
        source.add("tw_statistics.c")
    has_arguments = bool(source.uses & {"SAMPLE", "SLOPE", "PERCENTILE"})
    normalises = any((it.centre, it.spread) != (0, 1) for it in features)
    source.use(WINDOWS=True, STATISTICS=statistics, ARGUMENTS=has_arguments, NORMALISING=normalises)

    rows = []
    for it, column in zip(features, columns, strict=True):
        fields: list[object] = [KIND_NAMES[it.kind], column, it.lag_ticks, it.length_ticks]
        if statistics:
            fields += [gcd(it.length_ticks, pipeline.features.hop_ticks), it.min_count]
            fields += [it.per_window]
        if has_arguments:
            arguments = {"slope": pipeline.step_ns / 1e9, "percentile": (it.percent or 0) / 100}
            fields += [arguments.get(it.kind, float(it.position))]
        rows.append((fields + [float(it.centre), float(it.spread)] * normalises, it.name))
    whole_bytes = 6 + source.types["length"].itemsize * (4 if statistics else 2)
    floats = has_arguments + 2 * normalises
    return source.rows(rows, 8 * (floats - (-whole_bytes // 8)) if floats else whole_bytes)
