"""From a density and a proposal to a checked answer."""
