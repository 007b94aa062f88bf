"""What differs on Windows, where `make test-windows` runs the tests."""

import signal
import sys

import pytest

WINDOWS = sys.platform == "win32"

# On Windows, the status is the number that `os.kill` was given.
KILLED_STATUS = 9 if WINDOWS else -signal.SIGKILL
INTERRUPTED_STATUS = 0xC000013A if WINDOWS else -signal.SIGINT


def needs_posix(feature):
    return pytest.mark.skipif(WINDOWS, reason=f"Windows has no {feature}")
