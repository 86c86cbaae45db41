"""The run directory and what is rendered from it."""
