"""Starts the host: `python PATH/__main__.py PORT`."""

import importlib
import importlib.util
import os
import sys

if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("--env-python must be Python 3.10 or later")
    folder = os.path.dirname(os.path.abspath(__file__))
    # The env is imported from the working directory, as with `python -m`, and must not see our modules.
    sys.path[:] = [os.getcwd(), *(path for path in sys.path if os.path.realpath(path) != os.path.realpath(folder))]
    spec = importlib.util.spec_from_file_location("envusers_host", os.path.join(folder, "__init__.py"))
    assert spec is not None and spec.loader is not None
    package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    importlib.import_module("envusers_host.supervisor").main(int(sys.argv.pop()))
