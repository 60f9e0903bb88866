import math
import pickle
import statistics
from collections import defaultdict
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from thinwire.operators.blocks import Readings
from thinwire.operators.features import grid, windows
from thinwire.operators.features.channels import UNTIL_CHANGE, Channel
from thinwire.operators.features.extractor import Extractor
from thinwire.operators.features.spec import Feature
from thinwire.operators.features.statistics import STATISTICS
from thinwire.operators.features.targets import Targets
from thinwire.operators.features.ticks import to_ticks

STEP = 10**9
NAN = math.nan


def readings(seconds, *columns, gone=None):
    times = np.round(np.array(seconds, float) * STEP).astype(np.int64)
    return Readings("site", times, (), np.array(columns, float), gone and np.array(gone))


def part(whole, which):
    gone = None if whole.gone is None else whole.gone[:, which]
    return Readings("site", whole.times_ns[which], (), whole.values[:, which], gone)


def plain(*channels, hop=1):
    return Extractor(STEP, hop, channels, [Feature(c.name, c.name) for c in channels])


def first_values(chunks):
    pairs = (zip(rows.ticks.tolist(), rows.values[0].tolist(), strict=True) for rows in chunks)
    return {tick: None if math.isnan(value) else value for own in pairs for tick, value in own}


def run(extractor, whole):
    return [*extractor.push(whole, to_ticks(int(whole.times_ns[-1]), STEP)), *extractor.flush()]


def joined(chunks, width):
    return (
        np.concatenate([np.empty(0, np.int64), *(rows.ticks for rows in chunks)]),
        np.concatenate([np.empty((width, 0)), *(rows.values for rows in chunks)], axis=1),
        np.concatenate([np.empty(0, bool), *(rows.present for rows in chunks)]),
    )


def lacked(chunks):
    """Each tick with a channel that it lacked."""
    return {
        (int(rows.ticks[at]), int(channel))
        for rows in chunks
        if rows.lacking is not None
        for channel, at in zip(*rows.lacking.nonzero(), strict=True)
    }


def random_case(seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    channels = [
        Channel(
            f"c{index}",
            combine=pick("latest", "latest", "mean", "max"),
            hold_ticks=pick(0, 0, 0, 1, 4, UNTIL_CHANGE),
            median_ticks=pick(1, 1, 1, 3, 7),
            interpolate_ticks=pick(0, 0, 0, 1, 5),
        )
        for index in range(pick(1, 2, 3))
    ]
    features = [Feature(channel.name, channel.name) for channel in channels]
    for index in range(pick(0, 3, 8)):
        kind, length = pick("value", "diff", "sample", *STATISTICS), pick(2, 3, 4, 7, 16, 24, 37)
        windowed = kind not in ("value", "diff")
        features.append(
            Feature(
                f"f{index}",
                pick(*channels).name,
                kind,
                length_ticks=1 if kind == "value" else length,
                lag_ticks=pick(0, 0, 1, 9),
                min_count=pick(1, 1, 2, length) if windowed else 1,
                position=int(random.integers(length)) if kind == "sample" else 0,
                band_hz=(0.1, 0.5) if kind == "band" else None,
                percent=pick(0, 5, 37.5, 100) if kind == "percentile" else None,
                per_window=kind in ("sample", "max", "band", "slope") and pick(False, True),
                centre=pick(0.0, 0.0, 2.0),
            )
        )
    rows = 120
    steps = pick([1.0], [1.0] * 20 + [2, 3, 60], [0.3, 0.5, 1, 1.02, 1.3, 1.5, 2, 6], [0, 0.25, 1])
    seconds = pick(0, -50, 0.5) + random.choice(steps, rows).cumsum()
    values = random.normal(0, 10, (len(channels), rows)).round(pick(0, 9))
    values[random.random(values.shape) < pick(0, 0.05, 0.5)] = NAN
    gone = (np.isnan(values) & (random.random(values.shape) < 0.3)).tolist()
    return (
        channels,
        features,
        pick(1, 1, 2, 7, 12),
        readings(seconds, *values, gone=pick(None, gone)),
    )


def slow_channel(channel, whole, row, last_tick):
    """The rules for one channel, a tick at a time."""
    cells, gone = defaultdict(list), set()
    for index, time in enumerate(whole.times_ns.tolist()):
        tick = math.floor(Fraction(time, STEP) + Fraction(1, 2))
        if not math.isnan(value := whole.values[row, index]):
            cells[tick].append((time, value))
            gone.discard(tick)
        if whole.gone is not None and whole.gone[row, index]:
            gone.add(tick)
    combine = {"latest": lambda v: v[-1], "max": max, "mean": lambda v: sum(v) / len(v)}
    read = {t: combine[channel.combine]([v for _, v in cell]) for t, cell in cells.items()}
    half = channel.median_ticks // 2
    read = {t: statistics.median(v for u, v in read.items() if abs(u - t) <= half) for t in read}
    series = dict(read)
    for before, after in zip(read, [*list(read)[1:], None], strict=False):
        for tick in range(before + 1, last_tick + 1 if after is None else after):
            unbroken = not gone & set(range(before, tick + 1))
            close = after == before + 2 and cells[after][0][0] - cells[before][-1][0] <= 1.5 * STEP
            if after is not None and after - before - 1 <= channel.interpolate_ticks:
                slope = (read[after] - read[before]) / (after - before)
                series[tick] = slope * (tick - before) + read[before]
            elif unbroken and (close or tick - before <= channel.hold_ticks):
                series[tick] = read[before]
    return series


def slow_feature(feature, series, tick):
    end, length = tick - feature.lag_ticks, feature.length_ticks
    if feature.kind == "value":
        return series.get(end, NAN)
    if feature.kind == "diff":
        return series.get(end, NAN) - series.get(end - length, NAN)
    window = np.array([series.get(t, NAN) for t in range(end - length + 1, end + 1)])
    at = np.flatnonzero(~np.isnan(window))
    if len(at) < feature.min_count or (len(at) < 2 and feature.kind in ("std", "var", "slope")):
        return NAN
    if feature.per_window:
        window = (window - statistics.mean(window[at])) / (statistics.pstdev(window[at]) or 1)
    x = window[at]
    if feature.kind == "band":
        power = np.abs(np.fft.fft(np.nan_to_num(window - x.mean()))) ** 2
        return power[np.abs(np.fft.fftfreq(length)) > 0.1].sum() / length / len(x)
    if feature.kind in ("skewness", "kurtosis"):
        shape, least = (stats.skew, 3) if feature.kind == "skewness" else (stats.kurtosis, 4)
        return shape(x, bias=False) if len(x) >= least and np.ptp(x) else NAN
    special = {
        "peak_to_peak": lambda: np.ptp(x),
        "crest_factor": lambda: np.abs(x).max() / np.sqrt((x**2).mean()) if x.any() else NAN,
        "percentile": lambda: np.percentile(x, feature.percent),
        "sample": lambda: window[feature.position],
        "std": lambda: x.std(ddof=1),
        "var": lambda: x.var(ddof=1),
        "count": lambda: len(x),
        "rms": lambda: np.sqrt((x**2).mean()),
        "slope": lambda: np.polyfit(at, x, 1)[0],
        "last": lambda: x[-1],
        "zero_crossings": lambda: np.count_nonzero(np.diff(x < 0)),
    }
    return special.get(feature.kind, lambda: getattr(np, feature.kind)(x))()


@pytest.mark.parametrize("seed", range(150))
def test_features_follow_the_rules_applied_a_tick_at_a_time(seed):
    channels, features, hop, whole = random_case(seed)
    had_row = set(to_ticks(whole.times_ns, STEP).tolist())
    series = {c.name: slow_channel(c, whole, row, max(had_row)) for row, c in enumerate(channels)}
    with_value = set().union(*series.values())
    hops = sorted({math.ceil(tick / hop) for tick in had_row | with_value})
    hops = [h for h in hops if h * hop <= max(had_row)]
    expected = np.array(
        [[slow_feature(f, series[f.channel], h * hop) - f.centre for h in hops] for f in features]
    )

    chunks = run(Extractor(STEP, hop, channels, features), whole)

    ticks, values, present = joined(chunks, len(features))
    assert ticks.tolist() == hops
    np.testing.assert_allclose(values, expected, rtol=1e-9, atol=1e-9)
    read = np.isin(hops, [math.ceil(tick / hop) for tick in with_value])
    assert present.tolist() == (read | ~np.isnan(expected).all(axis=0)).tolist()

    grain = math.lcm(*(math.gcd(f.length_ticks, hop) for f in features))
    reach = math.ceil(max(f.reach_ticks for f in features) / grain) * grain

    def is_lacking(at, name):
        end, own = hops[at] * hop, series[name]
        empty = any(end - reach < tick <= end for tick in (had_row | with_value) - own.keys())
        costly = empty and np.isnan(expected[[f.channel == name for f in features], at]).any()
        return costly or not any(end - back in own for back in range(min(hop, reach)))

    assert lacked(chunks) == {
        (hops[at], row)
        for at in np.flatnonzero(present)
        for row, channel in enumerate(channels)
        if is_lacking(at, channel.name)
    }


@pytest.mark.parametrize("seed", range(150, 300))
def test_batching_chunking_and_restoring_change_no_bit(seed, monkeypatch):
    channels, features, hop, whole = random_case(seed)
    unbroken = Extractor(STEP, hop, channels, features)
    expected = joined(at_once := run(unbroken, whole), len(features))
    random, ticks = np.random.default_rng(seed), to_ticks(whole.times_ns, STEP)
    monkeypatch.setattr(grid, "CHUNK_VALUES", 1)
    monkeypatch.setattr(windows, "CHUNK_VALUES", 1)
    monkeypatch.setattr(windows, "MAX_ROWS_VALUES", 200)

    extractor, chunks, first = Extractor(STEP, hop, channels, features), [], 0
    while first < len(ticks):
        stop = first + int(random.choice([0, 1, 1, 2, 5, 60]))
        until = int(ticks[min(stop, len(ticks) - 1)] - random.choice([0, 0, 1, 4]))
        settled = extractor.settled
        fresh = list(extractor.push(part(whole, slice(first, stop)), until))
        assert all(settled <= rows.ticks[0] <= rows.ticks[-1] < extractor.settled for rows in fresh)
        chunks += fresh
        if random.random() < 0.3:
            state = pickle.loads(pickle.dumps(extractor.state()))
            extractor = Extractor(STEP, hop, channels, features)
            extractor.restore(state)
        first = stop
    chunks += extractor.flush()

    for got, wanted in zip(joined(chunks, len(features)), expected, strict=True):
        assert got.tobytes() == wanted.tobytes()
    assert lacked(chunks) == lacked(at_once)
    assert extractor.statistics() == unbroken.statistics()


def test_a_time_goes_to_the_nearest_tick_and_halves_go_up():
    times = [-16, -15, -14, 4, 5, 14, 15, 1_700_000_000_000_000_005]
    expected = [math.floor(Fraction(time, 10) + Fraction(1, 2)) for time in times]
    assert [to_ticks(time, 10) for time in times] == expected
    assert to_ticks(np.array(times), 10).tolist() == expected


@pytest.mark.parametrize("step_s", [30, 31])
@pytest.mark.parametrize("offset", [0, 0.5])
def test_a_period_that_is_not_the_step_leaves_no_holes_and_counts_collisions(step_s, offset):
    whole = readings(np.arange(2000) * 30.6 + offset * step_s, np.arange(2000))
    extractor = Extractor(step_s * STEP, 1, [Channel("x")], [Feature("x", "x")])
    got = first_values([*extractor.push(whole, 0), *extractor.flush()])

    latest = dict(zip(to_ticks(whole.times_ns, step_s * STEP).tolist(), range(2000), strict=True))
    span = range(min(latest), max(latest) + 1)
    assert got == {tick: latest.get(tick, latest.get(tick - 1)) for tick in span}
    counted = extractor.statistics()
    assert (counted.collisions, counted.filled) == (2000 - len(latest), len(span) - len(latest))


def test_an_empty_cell_or_a_missing_row_on_the_grid_is_not_filled():
    chunks = run(plain(Channel("x")), readings([0, 1, 2, 4], [1, NAN, 3, 5]))
    assert first_values(chunks) == {0: 1, 1: None, 2: 3, 4: 5}
    assert joined(chunks, 1)[2].tolist() == [True, False, True, True]


def test_a_dead_channel_is_lacking_from_when_its_hold_lapses_until_the_model_has_it_again():
    channels = [Channel("unused"), Channel("x"), Channel("y", hold_ticks=2)]
    features = [
        Feature("y", "y", "mean", length_ticks=8),
        Feature("x", "x", "std", length_ticks=8),
        Feature("y before", "y", lag_ticks=6),
    ]
    ticks = np.arange(30)
    whole = readings(ticks, ticks * NAN, ticks, np.where((ticks >= 10) & (ticks < 15), NAN, 1))
    chunks = run(Extractor(STEP, 1, channels, features), whole)
    assert lacked(chunks) == {(tick, 1) for tick in (12, 13, 14, 18, 19, 20)}


def test_a_slow_channel_is_not_lacking_if_each_hop_has_a_value():
    features = [Feature(name, name, "mean", length_ticks=10) for name in "xy"]
    ticks = np.arange(100)
    whole = readings(ticks, ticks, np.where(ticks % 4, NAN, 1))
    chunks = run(Extractor(STEP, 5, [Channel("x"), Channel("y")], features), whole)
    assert all(rows.lacking is None for rows in chunks)


def test_windows_of_1600_ms_every_700_ms_each_appear_once_with_half_open_borders():
    ticks = np.arange(100, 400)
    features = [Feature(kind, "x", kind, length_ticks=16) for kind in ("min", "max")]
    extractor = Extractor(STEP // 10, 7, [Channel("x")], features)
    chunks = [r for t in ticks for r in extractor.push(readings([t / 10], [t]), int(t) + 1)]
    hops, (least, most), _ = joined(chunks, 2)
    ends = ticks[ticks % 7 == 0]
    assert (hops * 7).tolist() == most.tolist() == ends.tolist()
    assert least.tolist() == np.maximum(ends - 15, 100).tolist()


@pytest.mark.parametrize("seed", range(300, 320))
def test_an_offset_gives_the_windows_of_a_recording_that_is_that_much_earlier(seed):
    channels, features, _, whole = random_case(seed)
    earlier = replace(whole, times_ns=whole.times_ns - 5 * STEP)
    shifted, level = (Extractor(STEP, 7, channels, features, offset) for offset in (5, 0))
    got, expected = (joined(run(*it), len(features)) for it in ((shifted, whole), (level, earlier)))
    assert [it.tobytes() for it in got] == [it.tobytes() for it in expected]
    assert shifted.settled == level.settled


def test_steady_readings_are_given_out_with_no_delay():
    extractor = plain(Channel("x"))
    assert first_values(extractor.push(readings([7, 8], [1, 2]), 9)) == {7: 1, 8: 2}
    assert extractor.settled == 9


def test_a_median_filter_delays_by_half_its_width():
    extractor = plain(Channel("x", median_ticks=5))
    got = first_values(extractor.push(readings(range(6), [1, 1, 99, 1, 1, 1]), 6))
    assert got == dict.fromkeys(range(4), 1)
    assert extractor.settled == 4


def test_a_value_holds_by_the_clock_through_a_reboot_until_the_sensor_is_gone():
    channel = Channel("door", hold_ticks=UNTIL_CHANGE)
    extractor, quiet = plain(channel), 14 * 3600
    got = first_values(extractor.push(readings([0], [1]), quiet))
    assert got == dict.fromkeys(range(quiet), 1)

    rebooted = plain(channel)
    rebooted.restore(extractor.state())
    assert not list(rebooted.jump())
    later = 10**9
    assert not list(rebooted.push(None, later))
    assert first_values(rebooted.push(None, later + 2)) == {later: 1, later + 1: 1}
    farewell = readings([later + 3], [NAN], gone=[[True]])
    assert first_values(rebooted.push(farewell, 2 * later)) == {later + 2: 1, later + 3: None}


def test_a_jump_back_forgets_windows_and_timed_holds():
    channels = [Channel("x", hold_ticks=100), Channel("y")]
    extractor = Extractor(STEP, 1, channels, [Feature("sum", "x", "sum", length_ticks=1000)])
    before = [*extractor.push(readings([600, 601], [1, 2], [0, 0]), 601), *extractor.jump()]
    assert first_values(before) == {600: 1, 601: 3}
    assert first_values(run(extractor, readings([0, 1], [NAN, 5], [0, 0]))) == {0: None, 1: 5}


def test_years_with_nothing_held_are_not_walked():
    channel = Channel("x", hold_ticks=1, median_ticks=3, interpolate_ticks=2)
    features = [Feature("mean", "x", "mean", length_ticks=50)]
    extractor = Extractor(STEP, 1, [channel], features)
    far = 9 * 10**9
    assert first_values(run(extractor, readings([0, far], [1, 2]))) == {0: 1, 1: 1, far: 2}


def test_a_long_hold_comes_in_bounded_chunks_and_leaves_a_small_state():
    extractor = plain(Channel("x", hold_ticks=UNTIL_CHANGE))
    sizes = [len(rows.ticks) for rows in extractor.push(readings([0], [1]), 2_000_000)]
    assert sum(sizes) == 2_000_000
    assert max(sizes) <= grid.CHUNK_VALUES
    assert len(pickle.dumps(extractor.state())) < 2000


def test_a_reading_for_a_closed_tick_is_counted_and_changes_nothing():
    extractor = plain(Channel("x"))
    chunks = [*extractor.push(readings([1], [1]), 2), *run(extractor, readings([1, 2], [9, 2]))]
    assert first_values(chunks) == {1: 1, 2: 2}
    assert extractor.statistics().late == 1


@pytest.mark.parametrize("kind", ["median", "percentile", "mean", "std", "slope", "kurtosis"])
def test_long_windows_give_the_same_bits_in_bulk_and_a_tick_at_a_time(kind):
    values = np.random.default_rng(0).normal(1e6, 1, 1500)
    values[::7], values[100] = NAN, np.inf
    feature = Feature("f", "x", kind, 601, percent=97.5 if kind == "percentile" else None)
    whole = readings(range(1500), values)
    bulk = first_values(run(Extractor(STEP, 1, [Channel("x")], [feature]), whole))

    extractor = Extractor(STEP, 1, [Channel("x")], [feature])
    list(extractor.push(part(whole, slice(1490)), 1490))
    series = {tick: value for tick, value in enumerate(values) if np.isfinite(value)}
    for tick in range(1490, 1500):
        got = first_values(extractor.push(part(whole, slice(tick, tick + 1)), tick + 1))
        assert got.items() <= bulk.items()
        assert bulk[tick] == pytest.approx(slow_feature(feature, series, tick), abs=1e-8)


def test_the_shape_of_a_window_is_what_pandas_rolls():
    values = np.random.default_rng(0).gamma(2, size=300)
    values[::11] = NAN
    rolling = pd.Series(values).rolling(20, min_periods=1)
    shape = Feature("f", "x", length_ticks=20)
    for feature, expected in (
        (replace(shape, kind="skewness"), rolling.skew()),
        (replace(shape, kind="kurtosis"), rolling.kurt()),
        (replace(shape, kind="percentile", percent=90.0), rolling.quantile(0.9)),
    ):
        chunks = run(Extractor(STEP, 1, [Channel("x")], [feature]), readings(range(300), values))
        np.testing.assert_allclose(joined(chunks, 1)[1][0], expected, rtol=1e-9)


def test_a_constant_window_has_its_value_as_mean_and_no_spread():
    mean = Feature("mean", "x", "mean", length_ticks=24, min_count=2)
    features = [mean, replace(mean, kind="std"), replace(mean, kind="slope")]
    chunks = run(Extractor(STEP, 1, [Channel("x")], features), readings(range(60), [0.1] * 60))
    assert (joined(chunks, 3)[1][:, 1:].T == [0.1, 0, 0]).all()


def test_a_tick_is_paired_with_the_unfiltered_target_one_horizon_later():
    targets = Targets(STEP, 2, 3 * STEP, Channel("y", interpolate_ticks=5))
    values = [0, 1, 2, 3, 4, NAN, 6, 7]
    pairs = [*targets.push(readings(range(8), values), 7), *targets.flush()]
    got = {tick: value for own in pairs for tick, value in zip(*own, strict=True)}
    assert got == {-1: 1, 0: 3, 2: 7}
