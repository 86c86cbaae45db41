"""`envusers preflight` runs the other studies within one time limit, and says whether training can start."""
