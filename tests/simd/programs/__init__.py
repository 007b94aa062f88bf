"""Random functions of one row: drawing them, checking an engine on them, and shrinking them."""

from .checking import Failure, check
from .generate import random_program
from .shrinking import shrink
from .source import script

__all__ = ["Failure", "check", "random_program", "script", "shrink"]
