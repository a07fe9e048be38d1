"""Resumable HTTP downloads, and extraction of one member of a remote zip archive."""
