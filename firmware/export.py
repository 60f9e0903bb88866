"""Writing one device of a bundle as a C library."""

import json
from os import PathLike
from pathlib import Path
from string import Template
from typing import Any

from thinwire.bundle.bundle import Bundle, BundleLike, Node, load_bundle
from thinwire.edge.rollout.generations import ALWAYS
from thinwire.edge.rollout.updates import write_holdings
from thinwire.firmware.encoders import add_encoder
from thinwire.firmware.features import KIND_NAMES, MILLISECOND_NS, add_features
from thinwire.firmware.footprint import footprint
from thinwire.firmware.frames import add_frames, add_link, add_lorawan, slot_bytes
from thinwire.firmware.source import Source, identifiers, quoted, type_name
from thinwire.operators.errors import UserError
from thinwire.operators.features.spec import needed_channels
from thinwire.operators.frames.header import MAX_GENERATION
from thinwire.transport.topics import RECEIPTS, Topics

_LIBRARY = {
    "README.md": "readme.txt",
    "CMakeLists.txt": "CMakeLists.txt",
    "library.properties": "library.properties",
    "zephyr/module.yml": "module.yml",
    "examples/Sensor/Sensor.ino": "Sensor.ino",
}
"""What surrounds the C, and the template of each."""
_MODEL_HEADER = "src/thinwire_model.h"
_PUBLIC = {
    "CHANNELS": "How many channels there are.",
    "FRAME_BYTES": "Room for a message that is seldom cut short.",
    "LEAST_FRAME_BYTES": "Room for one tick, whatever it holds.",
    "LEAST_OUTBOX_BYTES": "The least that tw_memory takes.",
    "TICK_BYTES": "What a tick takes in the outbox.",
    "STEP_MS": "The time between ticks, rounded down.",
}
_WIDE = {"STEP": "INT64_C", "SEED": "UINT32_C"}


def export(
    bundle: BundleLike,
    node: str,
    folder: str | PathLike[str],
    *,
    tables: bool = True,
    lorawan: bool = False,
    generation: int = 0,
) -> dict[str, Any]:
    """Write a device as a C library in `folder`, and return the memory that it will need.

    Without `tables`, the bundle's coding model is left out, and frames are longer. With
    `lorawan`, it sends uplinks instead of MQTT messages. `generation` is that of the rollout
    which gave the bundle to the site's Python devices, if one did.
    """
    bundle, folder = load_bundle(bundle), Path(folder)
    device, pipeline, source = bundle.node(node), bundle.pipeline, Source()
    if not 0 <= generation <= (0 if lorawan else MAX_GENERATION):
        raise UserError(
            f"--generation: expected the number that `rollout` printed, up to {MAX_GENERATION:,}, "
            f"and none with --lorawan; got {generation}."
        )
    try:
        _require_plain_device(bundle, device)
        assert device.part.encoder is not None
        add_features(source, device.part, pipeline)
        add_encoder(source, device.part.encoder)
        add_frames(source, device, pipeline, coded=tables)
        if lorawan:
            add_lorawan(source, device, pipeline)
        else:
            add_link(source, device, pipeline, generation)
    except UserError as error:
        raise UserError(f'cannot export "{node}": {error}') from error
    source.constants["TICK_BYTES"] = slot_bytes(source)
    source.constants["STEP_MS"] = pipeline.step_ns // MILLISECOND_NS
    _add_headers(source, bundle, device)

    needs = footprint(source)
    facts = {
        "node": node,
        "folder": str(folder),
        "flash_bytes": needs.code_bytes + needs.data_bytes,
        "ram_bytes": needs.state_bytes + needs.stack_bytes,
        **needs._asdict(),
        "tick_bytes": source.constants["TICK_BYTES"],
        "outbox_bytes_an_hour": slot_bytes(source) * 3_600 * 10**9 // pipeline.hop_ns,
        "least_outbox_bytes": source.constants["LEAST_OUTBOX_BYTES"],
        "frame_bytes": source.constants["FRAME_BYTES"],
    }
    texts = {f"src/{name}": text for name, text in source.files().items()}
    fills = {name: f"{it:,}" if isinstance(it, int) else it for name, it in facts.items()}
    for path, template in _LIBRARY.items():
        text = Template(source.select(f"library/{template}"))
        texts[path] = text.safe_substitute(fills, pipeline=pipeline.name)
    _write(folder, texts)
    return facts | {"files": sorted(texts)}


def _require_plain_device(bundle: Bundle, node: Node) -> None:
    pipeline = bundle.pipeline
    if children := pipeline.children(node.name):
        raise UserError(
            f"it is the gateway of {', '.join(children)}, and a gateway needs Python. Run it with "
            "`thinwire edge` and export its children, or make the bundle again without `parent`."
        )
    if node.part.answering:
        raise UserError(
            "it answers for its site, which needs Python. Make the bundle again without `offload`."
        )
    if node.part.encoder is None:
        raise UserError("the model uses none of its channels, so it need not run at all.")


def _add_headers(source: Source, bundle: Bundle, node: Node) -> None:
    pipeline, topics = bundle.pipeline, Topics(bundle.pipeline.name)
    before, after = topics.link("-", node.name, pipeline.devices[node.name].parent).split("/-/")

    def define(name: str) -> str:
        value = source.constants[name]
        text = f"#define TW_{name} " + (f"{_WIDE[name]}({value})" if name in _WIDE else str(value))
        return f"{text:<36}/* {_PUBLIC[name]} */" if name in _PUBLIC else text

    private = [name for name in source.constants if name not in _PUBLIC]
    source.add(
        "thinwire_model.h",
        origin=f'Device "{node.name}" of the pipeline "{pipeline.name}", fingerprint {node.scope}.',
        channels=_channel_names(node),
        topics=(
            f'#define TW_TOPIC(site) "{before}/" site "/{after}"\n'
            f'#define TW_RECEIPTS_TOPIC(site) TW_TOPIC(site) "{RECEIPTS}"\n'
            f'#define TW_CALLS_TOPIC "{topics.calls}"\n'
            f"#define TW_KEEPALIVE_S {pipeline.keepalive_s}"
        )
        + _holdings(pipeline.name, node.name, source.constants.get("GENERATION", 0)),
        constants="\n".join(
            [*map(define, _PUBLIC), "\n/* The rest is private. */", *map(define, private)]
        ),
        types="\n".join(f"typedef {type_name(it)} tw_{name};" for name, it in source.types.items()),
    )
    source.add("thinwire.h")
    source.add("thinwire_state.h")
    source.add("tw_private.h", kinds=",\n  ".join(KIND_NAMES.values()))


def _holdings(name: str, node: str, generation: int) -> str:
    """Return the message that lets the site's Python devices leave earlier generations."""
    if not generation:
        return ""
    topic = Topics(name).holdings("-", node).replace("/-/", '/" site "/')
    message = json.dumps(write_holdings({generation: ALWAYS}).decode())
    return (
        "\n\n/* Publish this message, retained, whenever the client has connected. */\n"
        f'#define TW_HAS_TOPIC(site) "{topic}"\n#define TW_HAS {message}'
    )


def _channel_names(node: Node) -> str:
    channels, taken, lines = node.part.channels, set[str](), ["enum {"]
    names = identifiers("TW_CH", [it.name for it in channels], taken)
    needed = needed_channels(node.part.features)
    for name, channel in zip(names, channels, strict=True):
        remark = "" if channel.name in needed else ", which the model does not use"
        lines.append(f"  {name}, /* {quoted(channel.name)}{remark} */")
    for name, channel in zip(names, channels, strict=True):
        if (texts := channel.categories) is not None:
            *known, other = identifiers(f"{name[:40]}_IS", [*texts, "unknown"], taken)
            lines += ["};\n\nenum {"]
            lines += [f"  {own}, /* {quoted(it)} */" for own, it in zip(known, texts, strict=True)]
            lines += [f"  {other} /* Any other text. */"]
    return "\n".join([*lines, "};"])


def _write(folder: Path, texts: dict[str, str]) -> None:
    """Write the files, in place of those of an earlier export and of nothing else."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give a folder for the library.")
    if (folder / _MODEL_HEADER).exists():
        for stale in (folder / "src").glob("tw_*.c"):
            stale.unlink()
    elif taken := [path for path in texts if (folder / path).exists()]:
        raise UserError(
            f"{folder} has a {taken[0]} that `export` did not write. Give the library a folder of "
            f"its own, such as {folder / 'thinwire'}."
        )
    # The header goes first, so that an export that is cut short can be run again.
    for path in sorted(texts, key=lambda it: it != _MODEL_HEADER):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(texts[path], "utf-8", newline="\n")
