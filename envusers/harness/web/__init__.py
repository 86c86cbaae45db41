"""Additions to Locust's web UI, and the Prometheus metrics."""
