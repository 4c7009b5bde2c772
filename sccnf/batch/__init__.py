"""Answering a table in shards, with checkpoints and threads."""
