"""Reading a file of alert rules, and checking it against a bundle."""

from collections.abc import Mapping, Sequence
from math import inf, isfinite
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from thinwire.bundle.bundle import Bundle
from thinwire.bundle.keys import Keys
from thinwire.bundle.pipeline import NAME, SECOND_NS
from thinwire.flows.cloud_steps.watches.site_watch import quiet_after_s
from thinwire.operators.alerts.rules import QUIET, Among, Holds, Limits, Rule, Rules
from thinwire.operators.errors import suggest
from thinwire.operators.features.spec import used_channels
from thinwire.operators.models.output import Label, plain_label

RulesLike: TypeAlias = str | PathLike[str] | Mapping[str, Any]
"""A rules file, or what `tomllib` makes of one."""

MAX_RULES = 256
SEVERITIES = ("critical", "warning", "info")
_LIMITS = ("above", "below", "clear_below", "clear_above")
_HOLDS = ("for", "clear_for", "unknown_after")


def load_rules(given: RulesLike, bundle: Bundle) -> Rules:
    """Return the rules for a bundle's predictions, or raise `UserError`."""
    top = Keys(given, "alerts") if isinstance(given, Mapping) else Keys.read(Path(given))
    top.allow("alerts", "quiet", "retired")
    quiet_ns = round(quiet_after_s(bundle.pipeline) * SECOND_NS)
    parts = {name: bundle.parts[name] for name in bundle.devices}
    owners = {
        it: name
        for name, part in parts.items()
        for it in used_channels(part.channels, part.features)
    }
    tables, own, holds, severities = top.table("alerts"), [], {}, {}
    if len(tables.values) > MAX_RULES:
        raise top.error("alerts", f"expected at most {MAX_RULES} rules, got {len(tables.values)}.")
    for name in sorted(tables.values):
        if name in QUIET:
            raise tables.error(name, "this rule is built in. Set its time under [quiet].")
        if not NAME.fullmatch(name):
            raise tables.error(name, "expected a name of up to 64 letters, digits, _ or -.")
        keys = tables.table(name)
        keys.allow("column", "is", "is_not", *_LIMITS, *_HOLDS, "needs", "severity")
        own.append(Rule(name, *_test(keys, bundle), _needs(keys, bundle.devices, owners)))
        hold_ns = keys.duration_ns("for")
        holds[name] = Holds(
            hold_ns,
            keys.duration_ns("clear_for", hold_ns),
            keys.duration_ns("unknown_after", quiet_ns),
        )
        severities[name] = keys.choice("severity", SEVERITIES, "critical")
    quiet = top.table("quiet")
    quiet.allow("site", "device", "channel")
    for name in QUIET:
        if quiet.values.get(key := name.removeprefix("quiet_")) is not False:
            hold_ns = (
                quiet_ns if quiet.values.get(key) is True else quiet.duration_ns(key, quiet_ns)
            )
            holds[name], severities[name] = Holds(hold_ns, 0, quiet_ns), "warning"
    retired = frozenset(top.texts("retired"))
    return Rules(tuple(own), holds, bundle.pipeline.hop_ns, owners, severities, retired)


def _test(keys: Keys, bundle: Bundle) -> tuple[str, Limits | Among]:
    columns: dict[str, Sequence[Label] | None] = {}
    for output in bundle.cloud.output.each:
        columns |= {output.column(): output.classes, **dict.fromkeys(output.figure_names)}
    if (column := keys.get("column", str) or "prediction") not in columns:
        known = f" Its columns are {', '.join(list(columns)[:20])}."
        raise keys.error("column", f'the model gives no "{column}".{known}')
    classes = columns[column]
    tests = [it for it in ("is", "is_not", *_LIMITS) if it in keys.values]
    if not {"is", "is_not", "above", "below"} & set(tests):
        example = "above = 0.9" if classes is None else f"is = {_spelt(classes[-1])}"
        raise keys.error("is", f"expected one of is, is_not, above and below, as in {example}.")
    if tests[0] in _LIMITS:
        if any(isinstance(plain_label(it), str | bool) for it in classes or ()):
            listed = _listed(classes or ())
            raise keys.error(tests[0], f'"{column}" is one of {listed}. Name a class with `is`.')
        return column, _limits(keys)
    if len(tests) > 1:
        raise keys.error(tests[1], f"it does not go with {tests[0]}. Write two rules.")
    if classes is None:
        raise keys.error(tests[0], f'"{column}" is a number. Give a limit with above or below.')
    given = keys.values[tests[0]]
    labels = tuple(given) if isinstance(given, list | tuple) and given else (given,)
    for label in labels:
        if not isinstance(label, Label) or plain_label(label) not in map(plain_label, classes):
            raise keys.error(tests[0], f"expected one of {_listed(classes)}, got {_spelt(label)}.")
    return column, Among(labels, negated=tests[0] == "is_not")


def _limits(keys: Keys) -> Limits:
    given = {key: it for key in _LIMITS if (it := keys.get(key, float)) is not None}
    for key, limit in given.items():
        if not isfinite(limit):
            raise keys.error(key, f"expected a finite number, got {limit}.")
    above, below = given.get("above", inf), given.get("below", -inf)
    limits = Limits(above, below, given.get("clear_below", above), given.get("clear_above", below))
    for key, way in (("clear_below", "above"), ("clear_above", "below")):
        if key in given and way not in given:
            raise keys.error(key, f"it goes with {way}, which this rule does not have.")
    if not below <= limits.clear_above <= limits.clear_below <= above:
        got = ", ".join(f"{key} = {it:g}" for key, it in given.items())
        order = "below <= clear_above <= clear_below <= above"
        raise keys.error(list(given)[-1], f"expected {order}, so that it can clear, got {got}.")
    return limits


def _needs(keys: Keys, devices: Sequence[str], owners: Mapping[str, str]) -> tuple[str, ...] | None:
    """A device stands for its channels too, and a channel cannot be had without its device."""
    if "needs" not in keys.values:
        return None
    needs = set()
    for name in keys.texts("needs"):
        if name not in devices and name not in owners:
            hint = suggest(name, [*devices, *owners])
            raise keys.error("needs", f'the model uses no device or channel "{name}".{hint}')
        needs |= {name, owners.get(name, name), *(it for it in owners if owners[it] == name)}
    return tuple(sorted(needs))


def _spelt(label: object) -> str:
    return f'"{label}"' if isinstance(label, str) else str(label).lower()


def _listed(classes: Sequence[Label]) -> str:
    return ", ".join(map(_spelt, classes[:20]))
