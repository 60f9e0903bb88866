"""Reading a recording into plain Python values, for tests to compare."""

from datetime import UTC, datetime, timedelta

import numpy as np

from thinwire.bundle.keys import Keys
from thinwire.bundle.recording_spec import parse_recording
from thinwire.operators.features.channels import Channel
from thinwire.recordings.recording import open_recording


def opened(sources, step_ns=None, **keys):
    return open_recording(sources, parse_recording(Keys(keys, "test")), step_ns)


def ns(text):
    time = datetime.fromisoformat(text)
    since = (time if time.tzinfo else time.replace(tzinfo=UTC)) - datetime.fromtimestamp(0, UTC)
    return since // timedelta(microseconds=1) * 1000


def rows(recording, *names):
    """Return (site, time, values...) with None for no reading and "gone" for a marker."""
    channels = [Channel(name, recording.categories(name)) for name in names or recording.columns]
    found = []
    for block in recording.blocks(channels, repeats=True):
        for row, time in enumerate(block.times_ns.tolist()):
            cells = []
            for index, channel in enumerate(channels):
                value = block.values[index, row].item()
                if np.isnan(value):
                    value = "gone" if block.gone is not None and block.gone[index, row] else None
                elif channel.categories:
                    value = channel.categories[int(value)]
                cells.append(value)
            found.append((block.site, time, *cells))
    return found


def saved(folder, text, name="log.csv"):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode())
    return path
