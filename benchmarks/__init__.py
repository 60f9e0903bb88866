"""Measurements against fair baselines. Run one as `python -m benchmarks.NAME`."""
