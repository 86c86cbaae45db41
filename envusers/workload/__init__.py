"""What episodes do and when they start. No I/O: the clock and the random source are arguments."""
