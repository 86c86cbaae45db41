"""The commands as Python functions. Nothing here imports Locust or patches the process."""
