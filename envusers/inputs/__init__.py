"""Reads the files that users provide."""
