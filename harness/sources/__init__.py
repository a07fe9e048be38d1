"""The sources of the features or predictions that scores use: a backbone, a baseline or user-provided predictions."""
