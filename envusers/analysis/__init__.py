"""Turns measurements into figures and verdicts. This package does no I/O."""
