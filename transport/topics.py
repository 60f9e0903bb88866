"""The names of a pipeline's MQTT and Kafka topics."""

from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import quote, unquote

from thinwire.bundle.pipeline import NAME
from thinwire.operators.errors import BadData, UserError

MAX_SITE_BYTES = 128
RECEIPTS = "/r"
"""Appended to a link's topic for the receipts that travel back along it."""
REPLIES = "/a"
"""Appended likewise for the cloud's answers to what a node offloads."""


@lru_cache(maxsize=1 << 16)
def escape(site: str) -> str:
    """Spell a site's name so that it is one level of a topic, or one name in a folder."""
    if not 0 < len(site.encode(errors="replace")) <= MAX_SITE_BYTES or not site.isprintable():
        raise UserError(
            f"expected a site name of 1 to {MAX_SITE_BYTES} bytes of printable text, "
            f"got {site[:200]!r}."
        )
    escaped = quote(site, safe="")
    return f"%2E{escaped[1:]}" if escaped.startswith(".") else escaped


@lru_cache(maxsize=1 << 16)
def sender_of(topic: str) -> tuple[str, str]:
    """Return the site and node that a link's topic names."""
    try:
        _, escaped, node, *_ = topic.split("/")
        site = unquote(escaped)
        # One spelling for each site, or one device's topic could speak for another site.
        if escape(site) == escaped and NAME.fullmatch(node):
            return site, node
    except ValueError:
        pass
    raise BadData("topic", f"expected a topic of the form NAME/SITE/NODE, got {topic[:200]!r}")


def is_part(topic: str) -> bool:
    """Whether a topic is one of `Topics.part`."""
    return topic.split("/")[1:4:2] == ["*", "part"]


@dataclass(frozen=True, slots=True)
class Topics:
    """The topics of the pipeline called `name`."""

    name: str

    def link(self, site: str, node: str, to: str | None = None) -> str:
        """The MQTT topic of a node's frames, on their way to the gateway `to` or to the cloud."""
        return f"{self.name}/{escape(site)}/{node}" + (f"/to/{to}" if to else "")

    def uplinks(self, site: str | None = None) -> str:
        """The MQTT filter for the frames that one site, or every site, sends to the cloud."""
        return f"{self.name}/{'+' if site is None else escape(site)}/+"

    @property
    def calls(self) -> str:
        """The MQTT topic on which a bridge tells every device that it may have missed frames."""
        return f"{self.name}/*/*{RECEIPTS}"

    def predictions(self, site: str) -> str:
        """The MQTT topic of a site's predictions."""
        return f"{self.name}/predictions/{escape(site)}/out"

    def alert(self, site: str, rule: str, source: str = "") -> str:
        """The MQTT topic of an alert's state. Its fourth level keeps it apart from any link's."""
        about = f"/{quote(source, safe='')}" if source else ""
        return f"{self.name}/alerts/{escape(site)}/rule/{rule}{about}"

    @property
    def alerts(self) -> str:
        """The MQTT filter for the state of every alert."""
        return f"{self.name}/alerts/+/rule/#"

    def replies(self, site: str, node: str) -> str:
        """The MQTT topic of the cloud's answers to the ticks that a node offloads."""
        return self.link(site, node) + REPLIES

    def offers(self, site: str | None, node: str) -> str:
        """The MQTT topic of the rollouts to a node of one site, or for None of every site."""
        return f"{self.name}/{'*' if site is None else escape(site)}/{node}/offer"

    def part(self, node: str, generation: int | str) -> str:
        """The MQTT topic of a node's share of the bundle of a rollout."""
        return f"{self.name}/*/{node}/part/{generation}"

    def holdings(self, site: str, node: str) -> str:
        """The MQTT topic on which a node tells the others of its site which generations it runs."""
        return f"{self.link(site, node)}/has"

    @property
    def kafka_alerts(self) -> str:
        return f"{self.name}.alerts"

    @property
    def kafka_bundles(self) -> str:
        return f"{self.name}.bundles"

    @property
    def kafka_frames(self) -> str:
        return f"{self.name}.frames"

    @property
    def kafka_predictions(self) -> str:
        return f"{self.name}.predictions"

    @property
    def kafka_sites(self) -> str:
        return f"{self.name}.sites"

    @property
    def kafka_dead_letters(self) -> str:
        return f"{self.name}.dead-letters"
