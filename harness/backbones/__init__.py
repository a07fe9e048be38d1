"""Load a model from a Hub ID, a directory or a live module, and extract validated feature maps from it."""
