"""The versions of installed packages."""

from functools import cache
from importlib import metadata

RECORDED = ("envusers", "locust", "gevent", "websocket-client", "websockets", "geventhttpclient")
"""The packages whose versions `run.json` has."""

# Each lookup parses the whole description of a package.
version = cache(metadata.version)
