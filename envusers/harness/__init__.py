"""Locust listeners: options, coordination, recording, the verdict and the web additions."""
