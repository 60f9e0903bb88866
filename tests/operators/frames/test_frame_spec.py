"""docs/formats/frames.md, followed by a decoder that shares none of our code."""

import json
import re
import struct
import zlib
from itertools import compress, product
from pathlib import Path

import numpy as np
import pytest

from thinwire.operators.blocks import Run
from thinwire.operators.frames.curves.learning import learn_curves
from thinwire.operators.frames.curves.model import Curves
from thinwire.operators.frames.format import FrameFormat
from thinwire.operators.frames.tables import Tables, learn_tables
from thinwire.operators.models.interfaces import code_type

DOCS = Path(__file__).parents[3] / "docs" / "formats"
FORMATS = json.loads((DOCS / "frame_vectors.json").read_text())
VECTORS = [
    pytest.param(known, frame, id=f"{known['name']}: {frame['name']}")
    for known in FORMATS
    for frame in known["frames"]
]


def least_shift(number, limit):
    return next(bits for bits in range(64) if number >> bits < limit)


class RangeDecoder:
    def __init__(self, body):
        self.body = iter(body)
        self.span = 2**32
        self.value = int.from_bytes(bytes(next(self.body, 0) for _ in range(4)), "big")

    def slot(self, total):
        return self.value // (self.span // total)

    def narrow(self, total, bottom, size):
        self.span //= total
        self.value -= self.span * bottom
        self.span *= size
        while self.span < 2**24:
            self.value = self.value * 256 + next(self.body, 0)
            self.span *= 256

    def uniform(self, choices):
        value = 0
        while choices > 1:
            bits = least_shift(choices - 1, 4096)
            total = ((choices - 1) >> bits) + 1
            digit = self.slot(total)
            self.narrow(total, digit, 1)
            value += digit << bits
            choices = min(1 << bits, choices - (digit << bits))
        return value

    def token(self, bounds, row):
        slot = self.slot(65536)
        token = next(token for token in range(65536) if slot <= bounds[row + token])
        bottom = bounds[row + token - 1] + 1 if token else 0
        self.narrow(65536, bottom, bounds[row + token] + 1 - bottom)
        return token


def decode_with_tables(tables, body, sent, count):
    decoder, alphabets = RangeDecoder(body), tables["alphabets"]
    shifts = [least_shift(alphabet - 1, 256) for alphabet in alphabets]
    contexts = [17 + 32 * (((a - 1) >> s) + 1) for a, s in zip(alphabets, shifts, strict=True)]

    def token_in(column, context):
        return decoder.token(tables["bounds"], tables["rows"][sum(contexts[:column]) + context])

    first = {}
    for c in sent:
        context = 16 * first[c - 1] // alphabets[c - 1] if c - 1 in sent else 16
        start = token_in(c, context) << shifts[c]
        first[c] = start + decoder.uniform(min(1 << shifts[c], alphabets[c] - start))
    ticks, motion, activity, level = [first], dict.fromkeys(sent, 7), 0, 0
    for _ in range(count - 1):
        tick, paces = {}, 0
        for c, last in ticks[-1].items():
            token = token_in(c, 17 + 32 * (last >> shifts[c]) + 4 * motion[c] + level)
            sign, half = (1 if token % 2 else -1), (token + 1) // 2
            bits = next(bits for bits in range(32) if half - 8 * bits < 16)
            size = ((half - 8 * bits) << bits) + decoder.uniform(1 << bits)
            tick[c] = (last + sign * size) % alphabets[c]
            pace = sum(edge <= size for edge in (1, tables["medium"][c], tables["large"][c]))
            motion[c] = 3 + sign * pace
            paces += pace
        activity = 3 * activity // 4 + 64 * paces // max(len(sent), 1)
        level = sum(edge <= activity for edge in tables["levels"])
        ticks.append(tick)
    return ticks


def decode_with_curves(model, body, sent, count):
    decoder, alphabets, activity = RangeDecoder(body), model["alphabets"], 256
    shifts = [least_shift(alphabet - 1, 1024) for alphabet in alphabets]
    sizes = [((a - 1) >> s) + 1 for a, s in zip(alphabets, shifts, strict=True)]
    kept, ticks = {}, [{} for _ in range(count)]
    for tick, c in product(ticks, sent):
        n, curve, size = model["numbers"][c], model["curves"][c], sizes[c]
        marks = model["marks"][sum(sizes[:c]) + c :]
        restless, first_scale, first_error, by_error, by_activity, by_width = n[6:12]
        guess, scale, stay, last = 0, first_scale + 1, 0, 0
        if c in kept:
            x1, x2, x3, error, last, stayed = kept[c]
            w = n[3:6] if error > restless else n[:3]
            guess = x1 + (w[0] * (x1 - x2) + w[1] * (x2 - x3) + w[2] * x1) // 256
            guess, width = min(max(guess, -16384), 16384), marks[last + 1] - marks[last]
            scale = (by_error * error + by_activity * activity + by_width * width) // 256 + 1
            stay = n[12 + stayed]
        below = [0]
        for p in range(1, size):
            distance = marks[p] - guess
            knot, part = divmod((abs(distance) << 12) // (abs(distance) + scale), 256)
            mass = curve[knot] + (curve[knot + 1] - curve[knot]) * part // 256
            share = 32768 + mass if distance > 0 else 32768 - mass
            room = 65536 - size - n[14] - stay
            below.append(p + n[14] + stay * (p > last) + (p > 1) * share * room // 65536)
        p = decoder.token([slots - 1 for slots in [*below[1:], 65536]], 0)
        start, middle = p << shifts[c], (marks[p] + marks[p + 1]) // 2
        tick[c] = start + decoder.uniform(min(1 << shifts[c], alphabets[c] - start))
        if c in kept:
            activity = (7 * activity + min(abs(middle - x1) * n[15] // 256, 4096)) // 8
            kept[c] = middle, x1, x2, (3 * error + abs(middle - guess)) // 4, p, p == last
        else:
            kept[c] = middle, middle, middle, first_error, p, False
    return ticks


def decode(known, payload):
    assert zlib.crc32(payload[:-4], known["seed"]) == int.from_bytes(payload[-4:], "little")
    rest = iter(payload[:-4])

    def varint():
        byte = next(rest)
        return byte if byte < 128 else byte - 128 + 128 * varint()

    flags, zigzag, count = next(rest), varint(), varint()
    assert flags & 0xC0 == 0x40
    repeats = varint() if flags & 4 else 0
    evidence = [3] * known["devices"]
    if flags & 8:
        packed = [next(rest) for _ in range(known["devices"] // 4 + 1)]
        evidence = [packed[n // 4] >> 2 * (n % 4) & 3 for n in range(known["devices"])]

    def tick_set(form, count):
        if form == 3:
            bits = int.from_bytes(bytes(next(rest) for _ in range((count + 7) // 8)), "little")
            return [bool(bits >> tick & 1) for tick in range(count)]
        marks, inside, more = [], False, True
        while more:
            length, more = divmod(varint(), 2)
            marks, inside = marks + [inside] * length, not inside
        return marks + [inside] * (count - len(marks))

    era, form = divmod(varint(), 4) if flags & 0x20 else (0, 0)
    skipped = tick_set(form, count) if form else [False] * count
    count -= sum(skipped)
    lacking, channel, marks, more = [[] for _ in range(count)], -1, None, flags & 0x10
    while more:
        entry = varint()
        channel, form, more = channel + 1 + entry // 8, entry // 2 % 4, entry % 2
        marks = [True] * count if form == 0 else marks if form == 1 else tick_set(form, count)
        for own in compress(lacking, marks):
            own.append(channel)
    owners, tables, body = known["owners"], known["tables"], bytes(rest)
    sent = [c for c, o in enumerate(owners) if (3 in evidence if o < 0 else evidence[o] == 3)]

    if tables is None:
        floats = struct.iter_unpack("<f", body)
        ticks = [{c: next(floats)[0] for c in sent} for _ in range(count - repeats)]
    elif flags & 1:
        uniform = RangeDecoder(body).uniform
        ticks = [{c: uniform(tables["alphabets"][c]) for c in sent} for _ in range(count - repeats)]
    else:
        read = decode_with_curves if "curves" in tables else decode_with_tables
        ticks = read(tables, body, sent, count - repeats)
    carried = (
        [tick.get(c, silent) for c, silent in enumerate(known["silence"])]
        for tick in ticks[:1] * repeats + ticks
    )
    return {
        **({"era": era} if era else {}),
        **({"lacking": lacking} if any(lacking) else {}),
        "start": -(zigzag + 1) // 2 if zigzag % 2 else zigzag // 2,
        "evidence": evidence,
        "holds": bool(flags & 2),
        "ticks": [None if skip else next(carried) for skip in skipped],
    }


def frame_format(known):
    tables = known["tables"]
    if tables:
        kinds = {"rows": np.uint32, "bounds": np.uint16, "numbers": np.int32}
        kinds |= {"marks": np.int16, "curves": np.int16}
        kind = Curves if "curves" in tables else Tables
        tables = kind(**{k: np.array(v, kinds.get(k, np.int64)) for k, v in tables.items()})
    silence = np.array(known["silence"], code_type(tables and tables.alphabets))[:, None]
    owners = np.array(known["owners"])
    return FrameFormat(known["seed"], known["devices"], owners, silence, tables, known["channels"])


def run_in(known, frame):
    ticks, start = frame["ticks"], frame["start"]
    partials = np.array([it or known["silence"] for it in ticks], frame_format(known).silence.dtype)
    skipped, lacking = np.array([it is None for it in ticks]), None
    if "lacking" in frame:
        lacking = np.zeros((known["channels"], len(ticks)), bool)
        for tick, channels in zip(np.flatnonzero(~skipped), frame["lacking"], strict=True):
            lacking[channels, tick] = True
    told = (bytes(frame["evidence"]), frame["holds"], frame.get("era", 0), lacking)
    return Run(start, start + len(ticks), partials.T, *told, skipped if skipped.any() else None)


@pytest.mark.parametrize(("known", "frame"), VECTORS)
def test_the_page_is_enough_to_decode_a_vector(known, frame):
    told = {key: value for key, value in frame.items() if key not in ("name", "payload")}
    assert decode(known, bytes.fromhex(frame["payload"])) == told


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("known", "frame"), VECTORS)
def test_thinwire_writes_and_reads_a_vector(known, frame, compiled):
    frames, run = frame_format(known), run_in(known, frame)
    (payload,) = frames.pack([run], compiled=compiled)
    assert payload.hex() == frame["payload"]
    np.testing.assert_equal(frames.unpack([payload], compiled=compiled), [run])


def test_the_vectors_show_every_flag_and_the_example_on_the_page():
    payloads = [bytes.fromhex(frame["payload"]) for known in FORMATS for frame in known["frames"]]
    assert np.bitwise_or.reduce([payload[0] for payload in payloads]) == 0x7F
    (example,) = re.findall(r"^44 [0-9a-f ]+$", (DOCS / "frames.md").read_text(), re.MULTILINE)
    assert bytes.fromhex(example) in payloads


@pytest.mark.parametrize("learn", [learn_tables, learn_curves])
@pytest.mark.parametrize("seed", range(12))
def test_the_page_is_enough_to_decode_random_frames(seed, learn):
    rng = np.random.default_rng(seed)
    alphabets = rng.choice([1, 2, 3, 31, 32, 33, 256, 257, 4097, 70_000, 2**32], 5)
    steps = rng.laplace(size=(5, 2000)) * np.sqrt(alphabets)[:, None] * rng.random(2000) ** 4
    codes = (np.rint(steps).cumsum(axis=1) % alphabets[:, None]).astype(code_type(alphabets))
    tables = learn(codes, alphabets, np.zeros(2000, bool))
    known = {"seed": seed, "devices": 3, "owners": [0, 0, 1, 2, 2], "silence": [0] * 5}
    known["channels"] = 0
    known["tables"] = {name: array.tolist() for name, array in vars(tables).items()}
    frames = frame_format(known)
    for start in range(0, 1900, 190):
        evidence, ticks = rng.choice([1, 2, 3, 3, 3], 3), int(rng.integers(1, 60))
        partials = codes[:, start : start + ticks] * (evidence[known["owners"]] == 3)[:, None]
        (payload,) = frames.pack([Run(start, start + ticks, partials, bytes(evidence.tolist()))])
        assert decode(known, payload)["ticks"] == partials.T.tolist()
        for compiled in (False, True):
            (run,) = frames.unpack([payload], compiled=compiled)
            np.testing.assert_array_equal(run.partials, partials)
            assert frames.pack([run], compiled=compiled) == [payload]
