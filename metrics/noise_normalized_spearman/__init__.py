"""Spearman correlation with participants' responses, divided by their split-half correlation (the noise ceiling)."""

from .core import compute

__all__ = ["compute"]
