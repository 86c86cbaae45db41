"""Locust, loaded more quickly than by `python -m locust`. Commands such as `capacity` start it dozens of times."""

import gc
import sys
from importlib import metadata

# Loading makes many objects and no garbage, and at the default threshold a fifth of its time goes on collections.
gc.set_threshold(50_000)

# While it patches, gevent asks for its plugins 26 times, and each question would read every installed package.
_find_entry_points = metadata.entry_points
metadata.entry_points = _find_entry_points().select
try:
    from locust.main import main
finally:
    metadata.entry_points = _find_entry_points

if __name__ == "__main__":
    sys.argv[0] = "locust"  # The name in its error messages.
    main()
