"""Amortized posteriors: structured flows and their KL objectives."""
