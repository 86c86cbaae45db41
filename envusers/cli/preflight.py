"""The command `envusers preflight`."""

from envusers.cli.study import study_main


def main(argv: list[str]) -> int:
    return study_main("preflight", argv)
