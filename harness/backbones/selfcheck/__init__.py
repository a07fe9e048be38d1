"""Validation of a backbone before scoring: determinism, grid alignment and surrogate weights."""
