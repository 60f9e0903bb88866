"""Joining the partials of a site's devices by tick."""
