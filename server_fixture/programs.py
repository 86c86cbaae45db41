"""Lists the programs that a session's sandbox can run."""

from .shell import Shell
from .shop import Shop

Program = Shop | Shell
PROGRAMS: dict[str, type[Program]] = {"shop": Shop, "shell": Shell}
