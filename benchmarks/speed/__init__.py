"""CPU, memory, rates and latency."""
