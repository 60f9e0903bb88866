"""The arithmetic. No I/O, no clock, no Bytewax."""
