"""Reads the files that users hand in."""
