"""The two kinds of fault that thinwire reports: the caller's and a peer's."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """A mistake of the caller's. The message says where, what was expected and what to do."""


class BadData(ValueError):
    """Unusable data from a peer. A running job counts it under `cause` and carries on."""

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause


def suggest(name: str, choices: Iterable[str]) -> str:
    """Return ` Did you mean "x"?` for the choice nearest to `name`, or nothing if none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = get_close_matches(name.casefold(), by_folded, n=1)
    return f' Did you mean "{by_folded[nearest[0]]}"?' if nearest else ""
