"""Summaries, draws and predictions."""
