"""The server under test: starting it, reaching it, and sampling what its processes use."""
