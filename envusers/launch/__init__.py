"""Starts Locust and the bundled server as child processes."""
