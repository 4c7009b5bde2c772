"""Binding tables to a model, and simulating tables from it."""
