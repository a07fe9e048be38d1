"""Readouts: small models that are trained on frozen features. An ensemble is trained as one set of batched tensors."""
