"""The listeners that add our options, scheduling, recording, verdict and web pages to Locust."""
