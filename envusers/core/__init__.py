"""Words and numbers that every other layer shares. No I/O."""
