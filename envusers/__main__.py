import sys

from envusers.cli.main import main

sys.exit(main())
