"""Experiments on field models. Run one as `python -m benchmarks.fields.NAME`, or all by the package name."""
