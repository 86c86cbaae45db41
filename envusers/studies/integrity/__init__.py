"""`envusers integrity` finds out whether observations and rewards are the same under load as alone."""
