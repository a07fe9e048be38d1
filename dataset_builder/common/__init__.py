"""Utilities that the builder and the harness share: paths, progress output, text and the overwrite guard."""
