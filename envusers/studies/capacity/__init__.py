"""`envusers capacity` finds how many sessions a server holds, and what stops it from holding more."""
