"""Offline work: import, split and train models. The only place that knows model libraries."""
