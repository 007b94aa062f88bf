"""Running a job block by block: progress, checkpoints and failing rows."""

from ._decorator import stream
from ._load import Saved, load
from ._run import Run

__all__ = ["Run", "Saved", "load", "stream"]
