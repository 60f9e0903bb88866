"""The frames that are on their way along one link."""

from dataclasses import dataclass, field

from thinwire.edge.uplink.outbox import Frame
from thinwire.transport.receipts import Range, range_of
from thinwire.transport.runs import Run


@dataclass(slots=True)
class Flight:
    frames: list[Frame]
    """Frames with the same bytes share an identity, and one receipt does for them all."""
    sent_s: float
    """When it was sent or, in a run, when its receipt was asked for."""
    places: int
    """What it takes of the window: nothing, if it was fresh."""


@dataclass(slots=True)
class Flights:
    """What one connection has sent on a topic, and what it has learnt of the far end."""

    topic: str
    most_bytes: int
    stalls: int = 0
    awaited: dict[bytes, Flight] = field(default_factory=dict)
    """Those whose receipt is due, oldest first."""
    resting: dict[bytes, Flight] = field(default_factory=dict)
    """Those of a run, for which nobody has asked yet."""
    flying: int = 0
    places: int = 0
    sent_to: int = 0
    """Every frame up to this number is on its way, gone, or held."""
    progress_s: float = 0.0
    overtaken_s: float = 0.0
    """When the latest of the confirmed frames was sent."""
    fresh_s: float | None = None
    pace_s: float = 0.0
    """When the latest fresh frame was sent, and how long after the one before."""
    tried: bool = False
    takes_runs: bool = False
    plain_until_s: float = 0.0
    in_doubt: bool = False
    """The far end may have gone, so the next frame wants a receipt."""
    run: Run = field(default_factory=Run)
    numbered: list[bytes] = field(default_factory=list)
    """The identities of the frames sent in runs and not yet named by a receipt, in order."""
    held: Frame | None = None
    """The oldest of the frames that the far end is too old for."""

    def find(self, identity: bytes) -> Flight | None:
        return self.awaited.get(identity) or self.resting.get(identity)

    def await_all(self, now_s: float) -> None:
        """Expect a receipt for the resting frames."""
        if self.resting and not self.awaited:
            self.progress_s = now_s
        for flight in self.resting.values():
            flight.sent_s = now_s
        self.awaited |= self.resting
        self.resting = {}

    def named_by(self, named: Range) -> tuple[list[bytes], list[bytes]]:
        """Return the identities that a range confirms, and the earlier ones that it passes over."""
        try:
            at = self.numbered.index(named.first)
        except ValueError:
            return [named.first] if named.frames == 1 else [], []
        ids, passed = self.numbered[at : at + named.frames], self.numbered[:at]
        if range_of(b"".join(ids)) != named:
            return [], []
        del self.numbered[: at + named.frames]
        return ids, passed
