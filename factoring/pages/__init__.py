"""Self-contained HTML pages and SVG charts. Nothing here imports a model library."""
