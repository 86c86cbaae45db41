"""The part of a Locust process that runs users and reports their measurements to the master."""
