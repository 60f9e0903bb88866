"""Keeping frames until the far end of a link has confirmed them."""
