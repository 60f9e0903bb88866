"""Partials as bytes: where frames begin and end, their header, and their coding."""
