"""The ``anydnn`` command."""

import argparse
from collections.abc import Sequence

import anydnn
from anydnn import doctor


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="anydnn", description="cuDNN for any array.")
    parser.add_argument("--version", action="version", version=anydnn.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "doctor", help="list devices and libraries, test each engine, and say what to install"
    )
    parser.parse_args(argv)
    return 0 if doctor.examine() else 1
