"""One module for each score, listed in `catalog`. Importing them does not import torch."""
