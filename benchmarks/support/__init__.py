"""Shared by the benchmarks: timing, synthetic data and an implementation of the study's released method."""
