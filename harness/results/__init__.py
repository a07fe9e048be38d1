"""Results, and their storage on disk."""
