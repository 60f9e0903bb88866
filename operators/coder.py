"""The range coder, as specified in docs/frames.md.

These functions run as they stand on a device, and compiled in the cloud. So they use only
integers and flat sequences, which are lists and memoryviews in Python and arrays under numba.
Adding 0 to an item makes numba widen it to a signed 64 bits. They check no index: `Tables`
vouches for the model, and `FrameFormat` for the rest.

Codes lie tick by tick. A step's context depends only on earlier ticks, so the processor can
fetch the next column's row while it still works on this one.
"""

from typing import Any, NamedTuple, TypeAlias

Flat: TypeAlias = Any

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

SPARE_BOUNDS = 32
"""Past the last row, so that a search can read this many at once."""
WORST_BYTES = 7
"""No code takes more: 16 bits for its token and under 32 for the rest."""


class Model(NamedTuple):
    """`Tables`, laid out for the coder. The first five have an item for each column."""

    alphabets: Flat
    shifts: Flat
    origins: Flat
    medium: Flat
    large: Flat
    levels: Flat
    rows: Flat
    bounds: Flat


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


def encode(model: Model, batch: Batch, limits: Flat, codes: Flat, body: Flat, state: Flat) -> None:
    """Write each frame's shortest body, and fill in `byte_offsets`, `repeats` and `mixed`.

    `repeats` comes in as what each frame could repeat. `limits` has, for each row of `coded`,
    a tick's size in mixed radix, in 65,536ths of a byte.
    """
    width = len(model.alphabets)
    for frame in range(len(batch.masks)):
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
            end = encode_frame(
                model, batch.coded, mask, codes, first + skipped, stop, way >= 2, body, trial, state
            )
            if end - trial + extra < best:
                if size:
                    for byte in range(end - trial):
                        body[at + byte] = body[trial + byte]
                size = end - trial
                best = size + extra
                batch.repeats[frame], batch.mixed[frame] = skipped, way >> 1
        batch.byte_offsets[frame + 1] = at + size


def decode(model: Model, batch: Batch, sound: Flat, codes: Flat, body: Flat, state: Flat) -> None:
    """Fill in each frame's coded columns, and say in `sound` whether its body made sense.

    `body` must have a spare byte at its end.
    """
    width = len(model.alphabets)
    for frame in range(len(batch.masks)):
        first, stop = batch.tick_offsets[frame], batch.tick_offsets[frame + 1]
        at, end = batch.byte_offsets[frame], batch.byte_offsets[frame + 1]
        mask, skipped, mixed = batch.masks[frame], batch.repeats[frame], batch.mixed[frame] > 0
        sound[frame] = decode_frame(
            model, batch.coded, mask, codes, first + skipped, stop, mixed, body, at, end, state
        )
        for cell in range((first + skipped) * width - 1, first * width - 1, -1):
            codes[cell] = codes[cell + width]


def encode_frame(
    model: Model,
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
    width = len(alphabets)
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

    # A decoder reads zeros past the end, so end on the roundest number in the interval.
    if low + span > FULL:
        carry(body, at)
    elif low:
        last_byte = (low + NARROW - 1) >> 24
        body[at] = last_byte
        at += 1
    while at > begin and body[at - 1] == 0:
        at -= 1
    return at


def decode_frame(
    model: Model,
    coded: Flat,
    mask: int,
    codes: Flat,
    first: int,
    stop: int,
    mixed: bool,
    body: Flat,
    at: int,
    end: int,
    motions: Flat,
) -> bool:
    """Read the body from `at` to `end`, and return False if no encoder could have written it."""
    alphabets, shifts, origins, medium, large, levels, rows, bounds = model
    width = len(alphabets)
    value, span = 0, FULL
    for _ in range(4):
        value = value << 8 | (body[at] if at < end else 0)
        at += 1
    activity = level = 0
    for tick in range(first, stop):
        cell = tick * width
        moved = columns = 0
        for column in range(width):
            if not coded[mask + column]:
                continue
            alphabet = alphabets[column]
            number, choices = 0, alphabet
            last = token = 0
            if not mixed:
                shift = shifts[column]
                if tick == first:
                    context = neighbour(alphabets, coded, mask, codes, cell, column)
                else:
                    last = codes[cell + column - width] + 0
                    context = NEIGHBOURS + ((last >> shift) * MOTIONS + motions[column]) * LEVELS
                    context += level
                row = rows[origins[column] + context] + 0
                span >>= PROBABILITY_BITS
                if value >= span << PROBABILITY_BITS:
                    return False
                token = find_token(bounds, row, value // span)
                bottom = (bounds[row + token - 1] + 1) * (token > 0)
                value -= span * bottom
                span *= bounds[row + token] + 1 - bottom
                # Whether a byte is due is a toss-up, so the first is taken without a branch.
                due = span < NARROW
                value = value << 8 * due | body[min(at, end)] * (due & (at < end))
                span <<= 8 * due
                at += due
                if tick == first:
                    number = token << shift
                    choices = min(1 << shift, alphabet - number)
                else:
                    number, choices = (token + 1) >> 1, 1
                    if number >= EXACT_SIZES:
                        choices <<= (number >> 3) - 1
                        number = (8 + (number & 7)) * choices
            while True:
                while span < NARROW:
                    value = value << 8 | (body[at] if at < end else 0)
                    at += 1
                    span <<= 8
                if choices == 1:
                    break
                bits = digit_shift(choices)
                span //= ((choices - 1) >> bits) + 1
                digit = value // span
                if digit << bits >= choices:
                    return False
                value -= span * digit
                number += digit << bits
                choices = min(1 << bits, choices - (digit << bits))
            if mixed or tick == first:
                motions[column] = UNMOVED
            else:
                sign = 2 * (token & 1) - 1
                pace = (number > 0) + (number >= medium[column]) + (number >= large[column])
                motions[column] = STILL + sign * pace
                moved += pace
                columns += 1
                number = last + sign * number
                if number < 0:
                    number += alphabet
                elif number >= alphabet:
                    number -= alphabet
            codes[cell + column] = number
        if columns:
            activity, level = stir(activity, moved, columns, levels)
    return at - 3 >= end


def find_token(bounds: Flat, row: int, slot: int) -> int:
    """Return the token of a row that takes a slot."""
    at = row
    while bounds[at] < slot:
        at += 1
    return at - row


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
