"""Long runs, block by block: progress, checkpoints and failing rows."""

from ._decorator import stream
from ._run import Run

__all__ = ["Run", "stream"]
