"""Commands that answer one question about a server with several runs. Each has a folder of its own."""
