"""Splits, dataset lookup and the input geometry. This package does not import torch."""
