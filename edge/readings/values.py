"""From one field's value to the number that training would have seen."""

import math

from thinwire.bundle.recording_spec import RecordingSpec
from thinwire.edge.readings.mapping import Rule
from thinwire.operators.features.channels import Channel
from thinwire.recordings.rules.values import ValueReader, as_cell, as_text, plain_number


class FieldReader(ValueReader):
    """Reads one channel from one field, with a mapping file's translations and scale."""

    def __init__(self, channel: Channel, rule: Rule, spec: RecordingSpec) -> None:
        missing = spec.missing + rule.missing
        super().__init__(channel.categories, missing, spec.decimal_of(channel.name))
        self.channel, self._rule = channel.name, rule
        self._meanings = {
            spelling: self.read(meaning) if isinstance(meaning, str) else meaning
            for text, meaning in rule.values.items()
            for spelling in {text, plain_number(text)} - {None}
        }
        self._is_numeric = channel.categories is None and not rule.values
        self.plain = self._is_numeric and not missing and (rule.scale, rule.offset) == (1, 0)
        """A float in the field is already the channel's value."""

    def read_field(self, raw: object) -> float | None:
        """Return the value: NaN if there was no reading, and None if the sensor has none."""
        if raw is None:
            return math.nan
        if self._is_numeric and (type(raw) is float or (type(raw) is int and abs(raw) < 1e308)):
            value = None if raw in self.markers else raw
        else:
            for spelling in (word := as_text(raw).strip().lower(), plain_number(word)):
                if spelling in self._meanings:
                    return self._meanings[spelling]
            value = self.read(as_cell(raw))
        return None if value is None else value * self._rule.scale + self._rule.offset
