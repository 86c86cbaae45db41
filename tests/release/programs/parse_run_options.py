"""Parses command lines as `locust -f FILE` does when the file imports a user class of envusers.

The argument is a JSON list of pairs of command-line words and environment variables. It prints the options of each.
"""

import json
import sys

from envusers import OpenEnvUser  # noqa: F401

# isort: split
from locust.argument_parser import get_parser

parser = get_parser()
parsed = [vars(parser.parse_args(words, env_vars=variables)) for words, variables in json.loads(sys.argv[1])]
print(json.dumps(parsed, default=str))
