"""From readings to ticks, and from ticks to the features that a model takes."""
