"""The continuous normalizing flow engine."""
