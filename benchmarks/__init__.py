"""Benchmarks for the numbers in docs/. Run each from the repository root: `python -m benchmarks.NAME --help`."""
