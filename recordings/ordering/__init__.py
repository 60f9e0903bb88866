"""Putting rows in order of site and time, in bounded memory."""
