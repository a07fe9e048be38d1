"""Devices, kernels, processes, the Hub and atomic writes."""
