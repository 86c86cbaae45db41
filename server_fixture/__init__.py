"""This package is the bundled environment server.

It shares no code with the clients. If it did, the same mistake could be made on both sides and no test would fail.
"""
