"""From measurements to figures and verdicts. No I/O."""
