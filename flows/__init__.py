"""The jobs, as Bytewax dataflows. Start with `device.py` and `cloud.py`."""
