"""Finding the fastest settings by measuring."""

from ._decorator import tune
from ._report import Report

__all__ = ["Report", "tune"]
