"""Pickles name a class or a function by its module, so old module names must stay valid."""

import sys
import types


def keep_importable(module: str, **members: object) -> None:
    """Let `pickle` find `members` in `parajax.<module>`."""
    stand_in = types.ModuleType(f"parajax.{module}")
    vars(stand_in).update(members)
    sys.modules[stand_in.__name__] = stand_in
