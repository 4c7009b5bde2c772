"""The one training loop, with its schedule and optimiser."""
