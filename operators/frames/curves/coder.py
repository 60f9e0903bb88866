"""Coding with curves, as specified in docs/formats/frames.md.

A column's positions are intervals on a line. Its next value is guessed from the middles of its
last three, and a position's probability is what a curve around that guess puts between its ends.
No number outgrows 32 bits, so a microcontroller can do the same.

As in `frames.coder`, these functions run as they stand or compiled, and check no index.
"""

from typing import NamedTuple

from thinwire.operators.frames.coder import (
    FULL,
    MEMORY,
    NARROW,
    PROBABILITY_BITS,
    Batch,
    Flat,
    Reader,
    Scratch,
    bare,
    carry,
    digit_shift,
    finish,
    read_uniform,
    repeat_first,
    widen,
    write_shortest,
)

SLOTS = 1 << PROBABILITY_BITS
REACH = 16_384
"""Marks and guesses lie no further from zero."""
KNOTS = 17
USUAL_ACTIVITY = 256
MOST_ACTIVITY = 4096

# Where each of a column's numbers is. CALM and LIVELY are three weights, and STAY two shares.
CALM, LIVELY, RESTLESS = 0, 3, 6
FIRST_SCALE, FIRST_ERROR, BY_ERROR, BY_ACTIVITY, BY_WIDTH = 7, 8, 9, 10, 11
STAY, ZERO, STIR = 12, 14, 15
NUMBERS = 16

# What is remembered of a column, after its last three middles.
_ERROR, _LAST, _STAYED = 3, 4, 5


class CurveModel(NamedTuple):
    """`Curves`, laid out for the coder. The first three have an item for each column."""

    alphabets: Flat
    shifts: Flat
    origins: Flat
    """Where the column's marks begin."""
    numbers: Flat
    marks: Flat
    curves: Flat


def encode_curves(
    model: CurveModel, batch: Batch, limits: Flat, codes: Flat, body: Flat, room: Scratch
) -> None:
    """As `frames.coder.encode`."""
    write_shortest(write_frame, model, batch, limits, codes, body, room)


def write_frame(
    model: CurveModel,
    width: int,
    coded: Flat,
    mask: int,
    codes: Flat,
    first: int,
    stop: int,
    mixed: bool,
    body: Flat,
    begin: int,
    memory: Flat,
) -> int:
    """Write one body from `begin` on, and return where it ends."""
    low, span, at, activity = 0, FULL, begin, USUAL_ACTIVITY
    for tick in range(first, stop):
        for column in range(width):
            if not coded[mask + column]:
                continue
            rest, choices = codes[tick * width + column] + 0, model.alphabets[column]
            if rest >= choices:
                raise ValueError("a code lies outside its column's alphabet")
            if not mixed:
                shift, opens = model.shifts[column], tick == first
                position, expected = rest >> shift, expect(model, column, memory, activity, opens)
                bottom = slots_below(model, column, expected, position)
                size = slots_below(model, column, expected, position + 1) - bottom
                low, span, at = narrow(body, low, span // SLOTS, at, bottom, size)
                activity = remember(model, column, memory, activity, opens, expected[0], position)
                rest -= position << shift
                choices = min(1 << shift, choices - (position << shift))
            while choices > 1:
                bits = digit_shift(choices)
                digit, unit = rest >> bits, span // (((choices - 1) >> bits) + 1)
                low, span, at = narrow(body, low, unit, at, digit, 1)
                rest -= digit << bits
                choices = min(1 << bits, choices - (digit << bits))
    return finish(body, begin, at, low, span)


def narrow(
    body: Flat, low: int, unit: int, at: int, bottom: int, size: int
) -> tuple[int, int, int]:
    """Keep `size` units of the interval from `bottom` on, and return `low`, `span` and `at`."""
    low, span = low + unit * bottom, unit * size
    if low >= FULL:
        low -= FULL
        carry(body, at)
    while span < NARROW:
        body[at] = low >> 24
        low, span, at = (low & (NARROW - 1)) << 8, span << 8, at + 1
    return low, span, at


def decode_curves(
    model: CurveModel, batch: Batch, sound: Flat, codes: Flat, body: Flat, room: Scratch
) -> None:
    """As `frames.coder.decode`."""
    width, frames, reader = len(model.alphabets), len(batch.masks), room.readers[0]
    model, batch, codes, body, memory = bare((model, batch, codes, body, room.items))
    for frame in range(frames):
        reader.at, reader.end = batch.byte_offsets[frame], batch.byte_offsets[frame + 1]
        reader.value, reader.activity = 0, USUAL_ACTIVITY
        reader.span = reader.sound = 1
        widen(reader, body, FULL)
        first = batch.tick_offsets[frame] + batch.repeats[frame]
        for tick in range(first, batch.tick_offsets[frame + 1]):
            for column in range(width):
                if not batch.coded[batch.masks[frame] + column]:
                    continue
                code, choices, shift = 0, model.alphabets[column], model.shifts[column]
                if not batch.mixed[frame]:
                    code = read_position(model, column, memory, tick == first, reader, body)
                    code <<= shift
                    choices = min(1 << shift, choices - code)
                codes[tick * width + column] = code + read_uniform(reader, body, choices)
        sound[frame] = reader.sound & (reader.at - 3 >= reader.end)
        repeat_first(batch, frame, width, codes)


def read_position(
    model: CurveModel, column: int, memory: Flat, opens: bool, reader: Reader, body: Flat
) -> int:
    """Search for the position that takes the reader's value, outwards from the last one."""
    expected, unit = expect(model, column, memory, reader.activity, opens), reader.span // SLOTS
    if reader.value >= unit * SLOTS:
        reader.sound = reader.value = 0
    slot = reader.value // unit
    position, beyond, bottom, top = 0, positions(model, column), 0, SLOTS
    trial, stride = expected[3], 1
    while beyond - position > 1:
        if not position < trial < beyond:
            trial = (position + beyond) >> 1
        below = slots_below(model, column, expected, trial)
        if below <= slot:
            position, bottom, trial = trial, below, trial + stride
        else:
            beyond, top, trial = trial, below, trial - stride
        stride *= 2
    reader.value -= unit * bottom
    reader.span = unit * (top - bottom)
    widen(reader, body, NARROW)
    reader.activity = remember(model, column, memory, reader.activity, opens, expected[0], position)
    return position


def positions(model: CurveModel, column: int) -> int:
    """Return how many positions a column has."""
    count: int = ((model.alphabets[column] - 1) >> model.shifts[column]) + 1
    return count


def expect(
    model: CurveModel, column: int, memory: Flat, activity: int, opens: bool
) -> tuple[int, int, int, int]:
    """Return a guess, its scale, the extra slots of the last position, and that position."""
    numbers, own, kept = model.numbers, column * NUMBERS, column * MEMORY
    if opens:
        return 0, numbers[own + FIRST_SCALE] + 1, 0, 0
    x1, x2, x3 = memory[kept], memory[kept + 1], memory[kept + 2]
    error, last = memory[kept + _ERROR], memory[kept + _LAST]
    weights = own + (LIVELY if error > numbers[own + RESTLESS] else CALM)
    change = numbers[weights] * (x1 - x2) + numbers[weights + 1] * (x2 - x3)
    guess = x1 + ((change + numbers[weights + 2] * x1) >> 8)
    mark = model.origins[column] + last
    spread = numbers[own + BY_ERROR] * error + numbers[own + BY_ACTIVITY] * activity
    spread += numbers[own + BY_WIDTH] * (model.marks[mark + 1] - model.marks[mark])
    stay = numbers[own + STAY + memory[kept + _STAYED]]
    return min(max(guess, -REACH), REACH), (spread >> 8) + 1, stay, last


def slots_below(
    model: CurveModel, column: int, expected: tuple[int, int, int, int], position: int
) -> int:
    """Return how many slots all the positions before this one take."""
    guess, scale, stay, last = expected
    count, zero = positions(model, column), model.numbers[column * NUMBERS + ZERO]
    if position in (0, count):
        return SLOTS if position else 0
    slots: int = position + zero + (stay if position > last else 0)
    if position > 1:
        distance = model.marks[model.origins[column] + position] - guess
        along = (abs(distance) << 12) // (abs(distance) + scale)
        knot = column * KNOTS + (along >> 8)
        mass = model.curves[knot] + 0
        mass += (model.curves[knot + 1] - mass) * (along & 255) >> 8
        share = SLOTS // 2 + (mass if distance > 0 else -mass)
        slots += share * (SLOTS - count - zero - stay) >> PROBABILITY_BITS
    return slots


def remember(
    model: CurveModel,
    column: int,
    memory: Flat,
    activity: int,
    opens: bool,
    guess: int,
    position: int,
) -> int:
    """Take note of a column's position, and return the node's activity after it."""
    own, kept, mark = column * NUMBERS, column * MEMORY, model.origins[column] + position
    middle = (model.marks[mark] + model.marks[mark + 1]) >> 1
    if opens:
        memory[kept + 1] = memory[kept + 2] = middle
        memory[kept + _ERROR], memory[kept + _STAYED] = model.numbers[own + FIRST_ERROR], 0
    else:
        stir = abs(middle - memory[kept]) * model.numbers[own + STIR] >> 8
        activity = (7 * activity + min(stir, MOST_ACTIVITY)) >> 3
        memory[kept + 1], memory[kept + 2] = memory[kept], memory[kept + 1]
        memory[kept + _ERROR] = (3 * memory[kept + _ERROR] + abs(middle - guess)) >> 2
        memory[kept + _STAYED] = 1 if position == memory[kept + _LAST] else 0
    memory[kept], memory[kept + _LAST] = middle, position
    return activity


def weigh(
    model: CurveModel,
    column: int,
    seen: Flat,
    opens: Flat,
    activities: Flat,
    bits: Flat,
    memory: Flat,
) -> float:
    """Return what one column's positions would cost, given the `bits` of each count of slots."""
    ticks, total = len(seen), 0.0
    model, seen, opens, activities, bits, memory = bare(
        (model, seen, opens, activities, bits, memory)
    )
    for tick in range(ticks):
        position, expected = (
            seen[tick],
            expect(model, column, memory, activities[tick], opens[tick]),
        )
        top = slots_below(model, column, expected, position + 1)
        total += bits[top - slots_below(model, column, expected, position)]
        remember(model, column, memory, 0, opens[tick], expected[0], position)
    return total


def follow(model: CurveModel, seen: Flat, opens: Flat, activities: Flat, memory: Flat) -> None:
    """Fill in the activity with which each of (width, ticks) positions would be coded."""
    activity = USUAL_ACTIVITY
    for tick in range(len(opens)):
        if opens[tick]:
            activity = USUAL_ACTIVITY
        for column in range(len(seen)):
            activities[column, tick] = activity
            activity = remember(model, column, memory, activity, opens[tick], 0, seen[column, tick])
