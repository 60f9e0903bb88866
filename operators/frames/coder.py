"""The range coder, as specified in docs/formats/frames.md.

These functions run as they stand on a device, and compiled in the cloud. So they use only
integers and flat sequences, which are lists and memoryviews in Python and arrays under numba.
Adding 0 to an item makes numba widen it to a signed 64 bits. They check no index: `Tables`
vouches for the model, and `FrameFormat` for the rest.

Codes lie tick by tick. Within a frame each code waits for the one before, through a division, a
search and several loads. So the decoder takes a code from each of many frames in turn, and the
processor works on several at once. A step's context depends only on earlier ticks, so all the rows
of a tick are fetched into the cache before any is searched.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

Flat: TypeAlias = Any
Flats = TypeVar("Flats")

PROBABILITY_BITS = 16
LAST_SLOT = (1 << PROBABILITY_BITS) - 1
FULL = 1 << 32
NARROW = 1 << 24
"""An interval narrower than this is widened by a byte."""
MAX_DIGIT = 4096
EXACT_SIZES = 16
"""Smaller steps have a token each. Larger ones have eight tokens to a doubling."""

NEIGHBOURS = 17
"""Contexts of a first tick: sixteenths of the alphabet of the column before, or no such column."""
MOTIONS = 8
"""Classes of a column's last step: three sizes each way around STILL, and UNMOVED."""
STILL = 3
UNMOVED = 7
LEVELS = 4
"""Classes of how much all columns have moved of late."""
ACTIVITY_SCALE = 64

LANES = 32
"""How many frames are decoded side by side."""
MEMORY = 6
"""The fewest items of scratch for each column, which is what coding with curves remembers."""
SPARE_BOUNDS = 32
"""Past the last row, so that a search can read this many at once."""
WORST_BYTES = 7
"""No code takes more: 16 bits for its token and under 32 for the rest."""


class CodingModel(NamedTuple):
    """`Tables`, laid out for the coder. The first five have an item for each column."""

    alphabets: Flat
    shifts: Flat
    origins: Flat
    medium: Flat
    large: Flat
    levels: Flat
    rows: Flat
    bounds: Flat
    """Begins with `LAST_SLOT`, so that this comes before every row and no row is at 0."""


class Batch(NamedTuple):
    """Frames to code. The first five have an item for each frame, and the offsets one more."""

    tick_offsets: Flat
    byte_offsets: Flat
    repeats: Flat
    mixed: Flat
    masks: Flat
    """Where the frame's row of `coded` begins."""
    coded: Flat
    """Rows that say for each column whether it is in the frame."""


@dataclass(slots=True)
class Reader:
    """How far the decoder is through one frame. Under numba it is a record."""

    value: int = 0
    span: int = 0
    at: int = 0
    end: int = 0
    """The next byte of the body, and the one past its last."""
    cell: int = 0
    stop: int = 0
    """Where the next tick begins in the codes, and where the last one ends."""
    mask: int = 0
    item: int = 0
    """Where the frame's row of `coded` begins, and where its lane's items do."""
    activity: int = 0
    level: int = 0
    token: int = 0
    """Found, and not yet taken from `value`."""
    sound: int = 0


class Scratch(NamedTuple):
    """Room to work in. Each lane has a reader, a place in `busy`, and an item for each column."""

    readers: Flat
    busy: Flat
    items: Flat
    """The encoder keeps motions here. In decoding, an item is 0 for a column left out, and
    otherwise a context less its level, then that context's row, then the step read from it."""


def plain_scratch(width: int, frames: int) -> Scratch:
    """Return room for a batch in plain Python."""
    lanes = min(frames, LANES)
    return Scratch([Reader() for _ in range(lanes)], [0] * lanes, [0] * max(lanes, MEMORY) * width)


def encode(
    model: CodingModel, batch: Batch, limits: Flat, codes: Flat, body: Flat, room: Scratch
) -> None:
    """Write each frame's shortest body, and fill in `byte_offsets`, `repeats` and `mixed`.

    `repeats` comes in as what each frame could repeat. `limits` has, for each row of `coded`,
    a tick's size in mixed radix, in 65,536ths of a byte.
    """
    write_shortest(encode_frame, model, batch, limits, codes, body, room)


def write_shortest(
    write: Callable[..., int],
    model: Any,
    batch: Batch,
    limits: Flat,
    codes: Flat,
    body: Flat,
    room: Scratch,
) -> None:
    """As `encode`, for any model that has `alphabets` and a function like `encode_frame`."""
    width, frames = len(model.alphabets), len(batch.masks)
    model, batch, codes, body, motions = bare((model, batch, codes, body, room.items))
    for frame in range(frames):
        first, stop = batch.tick_offsets[frame], batch.tick_offsets[frame + 1]
        at, mask, repeats = batch.byte_offsets[frame], batch.masks[frame], batch.repeats[frame]
        # Ways 0 and 1 use the tables and 2 and 3 mixed radix; odd ones repeat. The best so far
        # is at `at`, and each other is tried behind it, unless its size is known to be no less.
        best, size = FULL, 0
        for way in range(4 if repeats else 3):
            skipped = repeats if way & 1 else 0
            extra = 0 if not skipped else 1 if skipped < 128 else 2
            least = ((stop - first - skipped) * limits[mask // width] + 65535) >> 16
            if (way == 1 and not repeats) or extra + (least if way >= 2 else 0) >= best:
                continue
            trial = at + size
            end = write(
                model,
                width,
                batch.coded,
                mask,
                codes,
                first + skipped,
                stop,
                way >= 2,
                body,
                trial,
                motions,
            )
            if end - trial + extra < best:
                if size:
                    for byte in range(end - trial):
                        body[at + byte] = body[trial + byte]
                size = end - trial
                best = size + extra
                batch.repeats[frame], batch.mixed[frame] = skipped, way >> 1
        batch.byte_offsets[frame + 1] = at + size


def encode_frame(
    model: CodingModel,
    width: int,
    coded: Flat,
    mask: int,
    codes: Flat,
    first: int,
    stop: int,
    mixed: bool,
    body: Flat,
    begin: int,
    motions: Flat,
) -> int:
    """Write one body from `begin` on, and return where it ends."""
    alphabets, shifts, origins, medium, large, levels, rows, bounds = model
    low, span, at = 0, FULL, begin
    activity = level = 0
    for tick in range(first, stop):
        cell = tick * width
        moved = columns = 0
        for column in range(width):
            if not coded[mask + column]:
                continue
            code, alphabet = codes[cell + column] + 0, alphabets[column]
            if code >= alphabet:
                raise ValueError("a code lies outside its column's alphabet")
            rest, choices = code, alphabet
            if not mixed:
                shift = shifts[column]
                if tick == first:
                    context = neighbour(alphabets, coded, mask, codes, cell, column)
                    token = rest >> shift
                    rest -= token << shift
                    choices = min(1 << shift, alphabet - (token << shift))
                    motions[column] = UNMOVED
                else:
                    last = codes[cell + column - width]
                    context = NEIGHBOURS + ((last >> shift) * MOTIONS + motions[column]) * LEVELS
                    context += level
                    step = rest - last
                    if 2 * step > alphabet:
                        step -= alphabet
                    elif 2 * step + alphabet <= 0:
                        step += alphabet
                    size, bits = abs(step), 0
                    while size >> bits >= EXACT_SIZES:
                        bits += 1
                    token = 2 * (8 * bits + (size >> bits)) - (step > 0)
                    choices = 1 << bits
                    rest = size & (choices - 1)
                    pace = (size > 0) + (size >= medium[column]) + (size >= large[column])
                    motions[column] = STILL + pace if step > 0 else STILL - pace
                    moved += pace
                    columns += 1
                slot = rows[origins[column] + context] + token
                bottom = (bounds[slot - 1] + 1) * (token > 0)
                span >>= PROBABILITY_BITS
                low += span * bottom
                span *= bounds[slot] + 1 - bottom
            while True:
                if low >= FULL:
                    low -= FULL
                    carry(body, at)
                while span < NARROW:
                    body[at] = low >> 24
                    at += 1
                    low = (low & (NARROW - 1)) << 8
                    span <<= 8
                if choices == 1:
                    break
                bits = digit_shift(choices)
                digit = rest >> bits
                span //= ((choices - 1) >> bits) + 1
                low += span * digit
                rest -= digit << bits
                choices = min(1 << bits, choices - (digit << bits))
        if columns:
            activity, level = stir(activity, moved, columns, levels)
    return finish(body, begin, at, low, span)


def finish(body: Flat, begin: int, at: int, low: int, span: int) -> int:
    """End a body on the roundest number in the interval, since a decoder reads zeros past it."""
    if low + span > FULL:
        carry(body, at)
    elif low:
        last_byte = (low + NARROW - 1) >> 24
        body[at] = last_byte
        at += 1
    while at > begin and body[at - 1] == 0:
        at -= 1
    return at


def decode(
    model: CodingModel, batch: Batch, sound: Flat, codes: Flat, body: Flat, room: Scratch
) -> None:
    """Fill in each frame's coded columns, and say in `sound` whether its body made sense.

    `body` must have a spare byte at its end.
    """
    width, frames, readers = len(model.alphabets), len(batch.masks), room.readers
    model, batch, codes, body = bare((model, batch, codes, body))
    busy, items = bare((room.busy, room.items))
    for group in range(0, frames, LANES):
        lanes = min(LANES, frames - group)
        for lane in range(lanes):
            readers[lane].item = lane * width
            read_opening(model, width, batch, group + lane, readers[lane], items, codes, body)
        while True:
            count = 0
            for lane in range(lanes):
                if readers[lane].cell < readers[lane].stop:
                    find_rows(model, width, readers[lane], items)
                    busy[count] = lane
                    count += 1
            if not count:
                break
            read_steps(model.bounds, width, readers, busy, count, items, body)
            for turn in range(count):
                take_steps(model, width, batch.coded, readers[busy[turn]], items, codes)
        for lane in range(lanes):
            reader, frame = readers[lane], group + lane
            sound[frame] = reader.sound & (reader.at - 3 >= reader.end)
            repeat_first(batch, frame, width, codes)


def repeat_first(batch: Batch, frame: int, width: int, codes: Flat) -> None:
    """Fill in the ticks that a frame's body left out as repeats."""
    first = batch.tick_offsets[frame] * width
    for cell in range(first + batch.repeats[frame] * width - 1, first - 1, -1):
        codes[cell] = codes[cell + width]


def read_opening(
    model: CodingModel,
    width: int,
    batch: Batch,
    frame: int,
    reader: Reader,
    items: Flat,
    codes: Flat,
    body: Flat,
) -> None:
    """Set a reader to a frame, and read its first tick, or every tick if it is in mixed radix."""
    alphabets, shifts, origins, _, _, _, rows, bounds = model
    coded, mask, mixed = batch.coded, batch.masks[frame], batch.mixed[frame]
    first = (batch.tick_offsets[frame] + batch.repeats[frame]) * width
    reader.stop = batch.tick_offsets[frame + 1] * width
    reader.cell = reader.stop if mixed else first + width
    reader.at, reader.end = batch.byte_offsets[frame], batch.byte_offsets[frame + 1]
    reader.mask, item = mask, reader.item
    reader.value = reader.activity = reader.level = 0
    reader.span = reader.sound = 1
    widen(reader, body, FULL)
    for cell in range(first, reader.cell, max(width, 1)):
        for column in range(width):
            items[item + column] = 0
            if not coded[mask + column]:
                continue
            code, choices, shift = 0, alphabets[column], shifts[column]
            if not mixed:
                context = neighbour(alphabets, coded, mask, codes, cell, column)
                row = rows[origins[column] + context]
                position = find_token(bounds, row, reader.value, reader.span)
                take_token(reader, body, bounds, row + position)
                items[item + column] = origins[column] + step_context(position, UNMOVED)
                code = position << shift
                choices = min(1 << shift, choices - code)
            codes[cell + column] = code + read_uniform(reader, body, choices)


def find_rows(model: CodingModel, width: int, reader: Reader, items: Flat) -> None:
    """Turn a lane's contexts into rows, and start to fetch them."""
    rows, bounds, level = model.rows, model.bounds, reader.level
    for item in range(reader.item, reader.item + width):
        context = items[item]
        if context:
            row = rows[context + level] + 0
            items[item] = row
            prefetch(bounds, row)


def read_steps(
    bounds: Flat, width: int, readers: Flat, busy: Flat, count: int, items: Flat, body: Flat
) -> None:
    """Turn the rows of `count` busy lanes into steps. Two short loops overlap better than one."""
    turns = range(count)
    for column in range(width):
        for turn in turns:
            reader = readers[busy[turn]]
            row = items[reader.item + column]
            if row:
                reader.token = find_token(bounds, row, reader.value, reader.span)
        for turn in turns:
            reader = readers[busy[turn]]
            item, token = reader.item + column, reader.token
            row = items[item]
            if not row:
                continue
            take_token(reader, body, bounds, row + token)
            size = (token + 1) >> 1
            if size >= EXACT_SIZES:
                choices = 1 << (size >> 3) - 1
                size = (8 + (size & 7)) * choices + read_uniform(reader, body, choices)
            items[item] = size * (2 * (token & 1) - 1)


def take_steps(
    model: CodingModel, width: int, coded: Flat, reader: Reader, items: Flat, codes: Flat
) -> None:
    """Turn a lane's steps into a tick's codes and the next tick's contexts."""
    alphabets, shifts, origins, medium, large, levels, _, _ = model
    cell, mask, item = reader.cell, reader.mask, reader.item
    moved = columns = 0
    for column in range(width):
        if not coded[mask + column]:
            continue
        step, alphabet = items[item + column], alphabets[column]
        code = codes[cell + column - width] + step
        if code < 0:
            code += alphabet
        elif code >= alphabet:
            code -= alphabet
        codes[cell + column] = code
        size = abs(step)
        pace = (size > 0) + (size >= medium[column]) + (size >= large[column])
        motion = STILL + pace if step > 0 else STILL - pace
        items[item + column] = origins[column] + step_context(code >> shifts[column], motion)
        moved += pace
        columns += 1
    if columns:
        reader.activity, reader.level = stir(reader.activity, moved, columns, levels)
    reader.cell += width


def take_token(reader: Reader, body: Flat, bounds: Flat, bound: int) -> None:
    """Narrow to the token at `bound`. A body that no encoder wrote is marked, and read on."""
    # Before a row is the end of another, whose last slot wraps round to zero.
    bottom = (bounds[bound - 1] + 1) & LAST_SLOT
    span, at = reader.span >> PROBABILITY_BITS, reader.at
    value = reader.value - span * bottom
    if reader.value >= span << PROBABILITY_BITS:
        reader.sound = value = 0
    span *= bounds[bound] + 1 - bottom
    # Whether a byte is due is a toss-up, so the first is taken without a branch.
    due = span < NARROW
    reader.value = (value << 8 | (body[at] if at < reader.end else 0)) >> 8 - 8 * due
    reader.span = span = span << 8 * due
    reader.at = at + due
    if span < NARROW:
        widen(reader, body, NARROW)


def read_uniform(reader: Reader, body: Flat, choices: int) -> int:
    """Read a number below `choices`, all of which are as likely."""
    number = 0
    while choices > 1:
        bits = digit_shift(choices)
        reader.span //= ((choices - 1) >> bits) + 1
        digit = reader.value // reader.span
        reader.value -= reader.span * digit
        if digit << bits >= choices:
            reader.sound = digit = 0
        widen(reader, body, NARROW)
        number += digit << bits
        choices = min(1 << bits, choices - (digit << bits))
    return number


def widen(reader: Reader, body: Flat, least: int) -> None:
    """Take in bytes until the span is at least `least`."""
    while reader.span < least:
        reader.value = reader.value << 8 | (body[reader.at] if reader.at < reader.end else 0)
        reader.at += 1
        reader.span <<= 8


def find_token(bounds: Flat, row: int, value: int, span: int) -> int:
    """Return the token of a row that takes `value`, or any token if that is past the last slot."""
    at, slot = row, value // (span >> PROBABILITY_BITS) & LAST_SLOT
    while bounds[at] < slot:
        at += 1
    return at - row


def bare(flats: Flats) -> Flats:
    """Return a tuple as it is. Under numba its arrays become pointers, which have no length."""
    return flats


def prefetch(bounds: Flat, row: int) -> None:
    """Do nothing. Under numba, ask for the start of a row to be brought into the cache."""


def step_context(position: int, motion: int) -> int:
    """Return the context of a step at the lowest level."""
    return NEIGHBOURS + (position * MOTIONS + motion) * LEVELS


def neighbour(alphabets: Flat, coded: Flat, mask: int, codes: Flat, cell: int, column: int) -> int:
    """Return the context of a column in a frame's first tick."""
    context = NEIGHBOURS - 1
    if column and coded[mask + column - 1]:
        context = codes[cell + column - 1] * context // alphabets[column - 1]
    return context


def stir(activity: int, moved: int, columns: int, levels: Flat) -> tuple[int, int]:
    """Return the activity and its level after a tick whose paces add up to `moved`."""
    activity = (activity * 3 >> 2) + moved * ACTIVITY_SCALE // columns
    return activity, (activity >= levels[0]) + (activity >= levels[1]) + (activity >= levels[2])


def digit_shift(choices: int) -> int:
    """Return how many low bits of a number below `choices` must wait for a later digit."""
    bits = 0
    while (choices - 1) >> bits >= MAX_DIGIT:
        bits += 1
    return bits


def carry(body: Flat, at: int) -> None:
    """Add one to the number whose last byte is before `at`."""
    at -= 1
    while body[at] == 255:
        body[at] = 0
        at -= 1
    body[at] += 1
