"""One module per command. None imports Locust: it runs as a process of its own."""
