"""The rules that recordings and live readings both follow. A device imports them: no polars."""
