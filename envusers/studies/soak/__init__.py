"""`envusers soak` finds out whether a server leaks."""
