"""`envusers check` finds out whether a server works, and what to run next."""
