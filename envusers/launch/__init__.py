"""Describes runs, and plays them in other processes."""
