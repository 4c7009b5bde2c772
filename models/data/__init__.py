"""A small table for each example model."""
