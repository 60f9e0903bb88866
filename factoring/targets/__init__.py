"""Several targets on one set of frames: a model for each, and the union of what they send."""
