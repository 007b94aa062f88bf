"""Mapping a function of one row over leading axes that broadcast."""

from ._decorator import vectorize

__all__ = ["vectorize"]
