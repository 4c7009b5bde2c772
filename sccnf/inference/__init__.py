"""Data sets to checked answers."""
