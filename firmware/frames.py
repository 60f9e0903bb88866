"""The C that turns partials into frames, keeps them, and sees them delivered."""

from math import isqrt
from typing import Any
from zlib import crc32

import numpy as np

from thinwire.bundle.bundle import Node
from thinwire.bundle.pipeline import SECOND_NS, Pipeline
from thinwire.firmware.features import MILLISECOND_NS
from thinwire.firmware.source import Source, narrowest, starts_of
from thinwire.operators.errors import UserError
from thinwire.operators.frames import coder, trigger
from thinwire.operators.frames.curves.coder import RESTLESS, STAY, ZERO
from thinwire.operators.frames.curves.model import Curves, position_counts
from thinwire.operators.frames.format import mixed_sizes
from thinwire.operators.frames.framer import MOST_SKIPPED
from thinwire.operators.frames.header import CHECKSUM_BYTES, with_generation
from thinwire.operators.frames.tables import Tables
from thinwire.operators.frames.varints import varints
from thinwire.operators.models.interfaces import code_type
from thinwire.transport.lorawan.airtime import LARGEST_PAYLOAD_BYTES
from thinwire.transport.lorawan.messages import ROOMY_BYTES, TIGHT_BYTES
from thinwire.transport.runs import MOST_ADDED_BYTES

_WINDOW = 32
"""How many frames may be on their way, and share a receipt. Each takes 8 bytes of RAM."""
_LONG_FRAME_BYTES = 128
"""Beside longer frames a receipt costs little, so half as many share it."""
_MEMORY_PAGES, _PAGE_HEAD_BYTES, _SLOT_HEAD_BYTES = 8, 16, 9
_LATEST_NS = 2**32 * SECOND_NS
_USUAL_FRAME_BYTES, _LARGEST_FRAME_BYTES = 1024, 16_000
_LONG_FORM_BYTES = 6
_LONGEST_WAIT_MS = 2**28


def add_frames(source: Source, node: Node, pipeline: Pipeline, *, coded: bool) -> None:
    """Add the framer, the outbox and a frame's content. Unless `coded`, codes go in mixed radix."""
    alphabets, width = node.alphabets, len(node.silence)
    source.types["code"] = np.dtype(np.uint32) if alphabets is None else code_type(alphabets)
    source.constants |= {"WIDTH": width, "SEED": node.frames.seed}
    _add_framer(source, node, pipeline)
    source.add("tw_content.c")
    source.add("tw_body.c")
    if alphabets is not None:
        source.use(CODES=True)
        source.types["alphabet"] = (sizes := narrowest(alphabets % 2**32)).dtype
        source.add("tw_body.c", data=source.array("tw_alphabets", sizes, public=True))
    if coded and (model := node.part.tables):
        source.use(CODING_MODEL=True)
        whole, fraction = divmod(mixed_sizes(np.ones(width, bool), model).item(), 1 << 16)
        source.constants |= {"MIXED_BYTES": whole, "MIXED_FRACTION": fraction}
        _add_curves(source, model) if isinstance(model, Curves) else _add_tables(source, model)

    slots = 2 * source.constants["QUIET_TICKS"] + 2
    page_bytes = _PAGE_HEAD_BYTES + slot_bytes(source) * -(-slots // (_MEMORY_PAGES - 1))
    source.constants |= {"LEAST_SLOTS": slots, "LEAST_OUTBOX_BYTES": _MEMORY_PAGES * page_bytes}
    source.add("tw_outbox.c")


def add_link(source: Source, node: Node, pipeline: Pipeline, generation: int) -> None:
    """Add delivery to a bridge or gateway, by runs and receipts."""
    header = 1 + len(varints([2 * _LATEST_NS // pipeline.hop_ns])) + CHECKSUM_BYTES
    if generation:
        source.use(GENERATION=True)
        source.constants["GENERATION"] = generation
        header += len(with_generation(generation, b""))
    sizes = _frame_sizes(source, node, MOST_ADDED_BYTES + header)
    if (least := sizes["LEAST_FRAME_BYTES"]) > _LARGEST_FRAME_BYTES:
        raise UserError(
            f"one tick may take {least:,} bytes, and a frame at most {_LARGEST_FRAME_BYTES:,}. "
            "Make its partials smaller with `thinwire tune`."
        )
    source.constants |= sizes | {
        "FRAME_BYTES": min(sizes["FRAME_BYTES"], max(least, _USUAL_FRAME_BYTES)),
        "MOST_FRAME_BYTES": _LARGEST_FRAME_BYTES,
        "WINDOW": _WINDOW // 2 if sizes["FRAME_BYTES"] > _LONG_FRAME_BYTES else _WINDOW,
        "PATIENCE_MS": _waiting_ms(2 * pipeline.receipts_ns + 2 * SECOND_NS),
        "OVERDUE_MS": _waiting_ms(2 * pipeline.quiet_ns + pipeline.receipts_ns),
    }
    source.use(MQTT=True)
    source.add("tw_link.c")
    source.add_data("tw_hashes.c", _hash_constants())


def add_lorawan(source: Source, node: Node, pipeline: Pipeline) -> None:
    """Add delivery over LoRaWAN, by hellos, short headers and receipts that name ticks."""
    if parent := pipeline.devices[node.name].parent:
        raise UserError(
            f'it sends to the gateway "{parent}", and a LoRaWAN device sends only to the network. '
            "Make the bundle again without `parent`."
        )
    sizes = _frame_sizes(source, node, _LONG_FORM_BYTES)
    if (least := sizes["LEAST_FRAME_BYTES"]) > LARGEST_PAYLOAD_BYTES:
        raise UserError(
            f"one tick may take {least} bytes, and an uplink at most {LARGEST_PAYLOAD_BYTES}. "
            "Make its partials smaller with `thinwire tune`."
        )
    source.constants |= {
        "LEAST_FRAME_BYTES": max(least, TIGHT_BYTES),
        "FRAME_BYTES": min(max(sizes["FRAME_BYTES"], ROOMY_BYTES), LARGEST_PAYLOAD_BYTES),
        "RECEIPT_BYTES": ROOMY_BYTES,
        "PROBE_MS": _waiting_ms(max(2 * pipeline.quiet_ns, 3600 * SECOND_NS)),
    }
    source.use(LORAWAN=True)
    source.add("tw_lorawan.c")
    source.add_data("tw_hashes.c", {"nibbles": _hash_constants()["nibbles"]})


def _frame_sizes(source: Source, node: Node, header_bytes: int) -> dict[str, int]:
    """Return room for one tick and for a full frame, given all of a header but its count."""
    constants, alphabets = source.constants, node.alphabets
    bits = 32 * constants["WIDTH"] if alphabets is None else np.log2(alphabets).sum() * 1.002
    lacking = constants["USED"] + (constants["USED"] > 16)
    return {
        name: header_bytes + len(varints([ticks])) + lacking + int(ticks * bits / 8) + 2
        for name, ticks in (("LEAST_FRAME_BYTES", 1), ("FRAME_BYTES", constants["FRAME_TICKS"]))
    }


def _waiting_ms(duration_ns: int) -> int:
    return min(duration_ns // MILLISECOND_NS, _LONGEST_WAIT_MS)


def slot_bytes(source: Source) -> int:
    """Return what one tick takes in an outbox that is written four bytes at a time."""
    code_bytes = source.types["code"].itemsize
    head = _SLOT_HEAD_BYTES - (-source.constants["USED"] // 8)
    return -(-(head + -head % code_bytes + code_bytes * source.constants["WIDTH"]) // 4) * 4


def _add_framer(source: Source, node: Node, pipeline: Pipeline) -> None:
    frame_ticks, quiet_ticks, period_ticks, on_change = node.framer(pipeline, None).timing
    source.constants |= {
        "FRAME_TICKS": frame_ticks,
        "QUIET_TICKS": quiet_ticks,
        "MOST_SKIPPED": MOST_SKIPPED,
        "MOST_AHEAD_TICKS": pipeline.max_ahead_ns // pipeline.hop_ns + 1,
    }
    source.use(ON_CHANGE=on_change, PERIOD=on_change and period_ticks)
    if "PERIOD" in source.uses:
        source.constants["PERIOD_TICKS"] = period_ticks
    source.add("tw_framer.c")
    if on_change and (scales := node.part.trigger):
        arrays: dict[str, Any] = {
            "LIMIT": trigger.LIMIT,
            "CODED": len(scales.positions),
            "lows": source.keys(np.fmax(scales.lows, -np.inf), down=False),
            "highs": source.keys(np.fmin(scales.highs, np.inf), down=True),
        }
        if scales.positions:
            arrays["starts"] = starts_of(scales.positions)
            arrays["positions"] = narrowest(np.concatenate(scales.positions))
        if scales.knots:
            arrays["knots"] = narrowest(np.concatenate(scales.knots))
        if has_slopes := scales.slopes is not None:
            arrays["slopes"] = np.asarray(scales.slopes, np.float64)
        has_floats = has_slopes or scales.knots
        source.types["strain"] = np.dtype(np.float64 if has_floats else np.uint32)
        source.use(TRIGGER=True, ARITHMETIC=has_floats, SLOPES=has_slopes, KNOTS=scales.knots)
        source.use(POSITIONS=scales.positions and not scales.knots)
        source.add_data("tw_trigger.c", arrays)


def _add_tables(source: Source, tables: Tables) -> None:
    model: coder.CodingModel = tables.model()
    small = ("shifts", "origins", "medium", "large", "levels")
    arrays: dict[str, Any] = {name: narrowest(getattr(model, name)) for name in small}
    source.add_data(
        "tw_tables.c", arrays | {"rows": narrowest(tables.rows), "bounds": tables.bounds}
    )


def _add_curves(source: Source, curves: Curves) -> None:
    model = curves.model()
    arrays: dict[str, Any] = {"marks": curves.marks}
    if model.shifts.any():
        source.use(SHIFTS=True)
        arrays["shifts"] = narrowest(model.shifts)
    rows = []
    for column, count in enumerate(position_counts(curves.alphabets)):
        weights, scales, stay, rest = np.split(curves.numbers[column], [RESTLESS, STAY, ZERO])
        fields = [
            f"marks + {model.origins[column]}",
            count,
            _braced(weights.reshape(2, 3)),
            *scales,
        ]
        fields += [_braced(stay), *rest, f"\n   {_braced(curves.curves[column])}"]
        rows.append((fields, f"column {column}"))
    source.add("tw_curves.c", data=source.declare(arrays), columns=source.rows(rows, 72))


def _braced(numbers: Any) -> str:
    return str(numbers.tolist()).replace("[", "{").replace("]", "}")


def _hash_constants() -> dict[str, Any]:
    """Work out the constants from their definitions."""
    primes = [n for n in range(2, 312) if all(n % it for it in range(2, isqrt(n) + 1))]
    words = {
        "nibbles": [crc32(bytes([it << 4]), 2**32 - 1) ^ 2**32 - 1 for it in range(16)],
        "square_roots": [int(it ** (1 / 2) % 1 * 2**32) for it in primes[:8]],
        "cube_roots": [int(it ** (1 / 3) % 1 * 2**32) for it in primes],
    }
    return {name: np.array(values, np.uint32) for name, values in words.items()}
