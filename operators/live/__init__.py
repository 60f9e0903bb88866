"""Live readings on their way to a device's ticks: judged by the clock, and put in order."""
