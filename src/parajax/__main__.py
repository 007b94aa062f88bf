"""The command line: `python -m parajax tune config.json`."""

import argparse
import logging
import sys
from pathlib import Path

from ._tune import _command
from ._tune._config import ConfigError, read_config
from ._tune._search import logger


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m parajax")
    commands = parser.add_subparsers(dest="command", required=True)
    tune = commands.add_parser("tune", help="time each combination in a process of its own")
    tune.add_argument(
        "config", type=Path, help="a JSON file; the manual's tuning page has its keys"
    )
    arguments = parser.parse_args()
    if not sys.stderr.isatty():  # a terminal gets a bar
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO)
    try:
        return _command.run(read_config(arguments.config))
    except (ConfigError, OSError) as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
