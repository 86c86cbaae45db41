"""The User classes."""
