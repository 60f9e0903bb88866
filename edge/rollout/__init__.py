"""Taking up a new bundle while running."""
