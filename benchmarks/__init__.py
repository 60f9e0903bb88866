"""Measurements against fair baselines. Run one as `make bench NAME=x`."""
