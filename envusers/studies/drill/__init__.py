"""`envusers drill`: what does the loss of a replica in the middle of an RL step cost?"""
