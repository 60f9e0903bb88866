"""Who may read and write which MQTT topics."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from thinwire.bundle.pipeline import Pipeline
from thinwire.transport.topics import RECEIPTS, REPLIES, Topics

Right = tuple[Literal["read", "write", "readwrite"], str]


def node_rights(pipeline: Pipeline, site: str, node: str | None) -> Iterator[Right]:
    """The rights of one node or, for None, of a process that serves a whole site."""
    link = Topics(pipeline.name).link
    if pipeline.offload.is_learnt and node in (None, top := pipeline.offload.node):
        yield "read", link(site, str(top)) + REPLIES
    if node is None:
        yield from _sends(link(site, "+"))
        yield from (("readwrite", link(site, "+", "+") + end) for end in ("", RECEIPTS))
        return
    parent = pipeline.devices[node].parent
    yield from _sends(link(site, node, parent))
    if pipeline.children(node):
        yield from _receives(link(site, "+", node))
    if pipeline.heartbeat_ticks:
        # With a bundle of version 0.1.0, a gateway passes frames on under their own names.
        for below in pipeline.devices:
            if node in pipeline.ancestors(below):
                yield from _sends(link(site, below, parent))


def rollout_rights(pipeline: Pipeline, site: str, node: str | None) -> Iterator[Right]:
    """What a node, or for None a whole site's process, needs besides to take part in rollouts."""
    topics = Topics(pipeline.name)
    yield "read", topics.holdings(site, "+")
    # A gateway with a broker of its own fetches for those below it, and speaks for them.
    below = [it for it in pipeline.devices if node in (it, *pipeline.ancestors(it))]
    for name in below if node else ["+"]:
        yield from (("read", topics.offers(to, name)) for to in (site, None))
        yield "read", topics.part(name, "+")
        yield "write", topics.holdings(site, name)


def job_rights(name: str) -> dict[str, list[Right]]:
    """The rights of the users that belong to no site."""
    results = f"{name}/predictions/+/out", Topics(name).alerts
    # Nodes take only signed offers, so a bridge can repeat a rollout and cannot make one.
    offering: list[Right] = [("write", f"{name}/+/+/offer"), ("write", Topics(name).part("+", "+"))]
    return {
        "bridge": [*_receives(Topics(name).uplinks()), *offering],
        "cloud": [("write", it) for it in (*results, Topics(name).uplinks() + REPLIES)],
        "operator": [
            *(("read", it) for it in results),
            *offering,
            ("readwrite", f"{name}-replay/#"),
            ("readwrite", f"{name}-load/#"),
        ],
    }


def acl_file(name: str, rights: Mapping[str, Sequence[Right]], *, by_pattern: bool) -> str:
    """Spell each login's rights for Mosquitto, which denies whatever is not listed.

    Mosquitto 2.0's time to load them grows with the square of the number of logins listed. So
    `by_pattern` lets every login send on the link of the same name, and lists only the differences
    from that. Later versions load a list quickly, and match no pattern to a login with a slash.
    """
    lines = [f"pattern read {Topics(name).calls}"]
    if by_pattern:
        lines += [f"pattern {access} {topic}" for access, topic in _sends(f"{name}/%u")]
    for login, granted in rights.items():
        implied = _sends(f"{name}/{login}") if by_pattern else []
        topics = {topic for _, topic in granted}
        rules = [f"topic deny {topic}" for _, topic in implied if topic not in topics]
        rules += [f"topic {' '.join(right)}" for right in granted if right not in implied]
        if rules:
            lines += ["", f"user {login}", *rules]
    return "\n".join(lines) + "\n"


def _sends(topic: str) -> list[Right]:
    return [("write", topic), ("read", topic + RECEIPTS)]


def _receives(topic: str) -> list[Right]:
    return [("read", topic), ("write", topic + RECEIPTS)]
