"""The clock by which the cloud measures silence."""

from thinwire.transport.kafka.records import CaughtUp

_MOST_CREDIT_S = 1.0


class CaughtUpClock:
    """It runs only while every partition is caught up: being behind is not silence."""

    def __init__(self, now_s: float = 0.0) -> None:
        self.now_s = now_s
        self._credit_s: dict[int, float] = {}

    def count(self, idle: CaughtUp) -> None:
        credit = self._credit_s
        earned_s = credit.get(idle.lane, 0) + idle.seconds
        credit[idle.lane] = min(earned_s, _MOST_CREDIT_S)
        if len(credit) == idle.lanes and (passed_s := min(credit.values())) > 0:
            self.now_s += passed_s
            self._credit_s = {lane: left - passed_s for lane, left in credit.items()}
