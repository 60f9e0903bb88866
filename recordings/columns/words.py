"""The words that sensors and loggers write in place of a number, in lower case."""

EMPTY = frozenset({"", "-", "--", "?", "na", "n/a", "#n/a", "nan", "-nan", "none", "null", "\\n"})
"""There was no reading. A held value carries on."""

GONE = frozenset({"unavailable", "unknown", "offline"})
"""The sensor said that it has no value, which ends a hold."""

TRUE = frozenset({"on", "true", "yes", "open"})
FALSE = frozenset({"off", "false", "no", "closed"})

NUMBERS = {**dict.fromkeys(TRUE, 1.0), **dict.fromkeys(FALSE, 0.0)}
"""What a switch's word is worth in a channel of numbers."""
