"""What episodes do and when they start. This package does no I/O: it is given the time and the random source."""
