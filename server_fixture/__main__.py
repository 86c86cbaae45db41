"""Run the bundled server with ``python -m envusers.server_fixture``."""

from .main import main

raise SystemExit(main())
