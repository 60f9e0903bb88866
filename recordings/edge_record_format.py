"""The files of `edge --record`: JSON Lines, as one gzip member for each write.

A line has `TIME` in nanoseconds since the Unix epoch, `SITE`, and the channels that had a reading.
"""

SUFFIX = ".readings-1.jsonl.gz"
"""The number is the format's version."""
TIME, SITE = "@time", "@site"
GONE, UNSEEN = "unavailable", "(unseen)"
