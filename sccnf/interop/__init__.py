"""Models and guides as Pyro sees them."""
