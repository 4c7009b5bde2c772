"""A compiled program as batched torch."""
