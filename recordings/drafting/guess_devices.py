"""Guessing devices from the names of their channels."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

OTHER = "sensors"
"""The device of channels whose names show none."""

_BREAK = re.compile(r"(?!(?<=\d)\.\d)[_./ -]+(?![^\[(]*[\])])")
_DOMAIN = re.compile(r"(?:binary_sensor|sensor|switch|light|climate|number|input_\w+?)\.")


def guess_devices(channels: Sequence[str], known: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the channels of each device. `known` has the devices that a recording names.

    A name is cut where what follows is shared by most other devices: `right_arm_acc_x` after
    `right_arm`, because `acc_x` also follows `torso`.
    """
    cuts = {name: _cuts(name) for name in channels if name not in known}
    owners = defaultdict(set)
    for choices in cuts.values():
        for _, rest in choices:
            owners[rest].add(choices[0][0])
    prefixes = dict(known)
    for name, choices in cuts.items():
        prefix, _ = max(choices, key=lambda cut: len(owners[cut[1]]), default=(OTHER, ""))
        prefixes[name] = OTHER if prefix == "column" else prefix

    members = defaultdict(list)
    for name in channels:
        members[prefixes[name]].append(name)
    devices: dict[str, list[str]] = {}
    for prefix, names in members.items():
        device = as_name(prefix, "device")
        devices[f"{device}_{len(devices) + 1}" if device in devices else device] = names
    return devices


def as_name(text: str, fallback: str) -> str:
    """Return `text` as a name that may stand in a topic."""
    return re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")[:56] or fallback


def shared_start(names: Sequence[str]) -> str:
    """Return the letters that all names start with."""
    first, last = min(names, default=""), max(names, default="")
    return first[: next((at for at, letter in enumerate(first) if letter != last[at]), None)]


def _cuts(name: str) -> list[tuple[str, str]]:
    name = name.casefold()
    if domain := _DOMAIN.match(name):
        name = name[domain.end() :]
    return [
        (name[: cut.start()], name[cut.end() :]) for cut in _BREAK.finditer(name) if cut.start()
    ]
