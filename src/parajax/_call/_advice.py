"""Restating an error from tracing in the user's terms, with its remedy."""

import re
from collections.abc import Sequence

import jax
import numpy as np

from .._base._arrays import DType, Shape
from ._arguments import Leaf

# How JAX's messages speak of the function, when they do not know where it is written.
_TRACING_OURS = r"The error occurred while tracing the function \S* for parajax\.\s*"


def add_advice(
    error: Exception, operands: Sequence[Leaf], types: Sequence[tuple[Shape, DType, bool]]
) -> None:
    """Change the error's message, or raise a better error."""
    text, tables = str(error), [leaf.name for leaf in operands if leaf.is_table]
    if "IO effects not supported in while_loop" in text:
        raise ValueError(
            "vmap cannot run an io_callback in a loop whose length depends on the row. Use "
            "jax.pure_callback, or vectorize with batch_size=None."
        ) from error
    if tables and ("string indexing" in text or isinstance(error, AttributeError)):
        raise TypeError(
            f"`{tables[0]}` is a table, which reaches the function as one array, without its "
            f"column names. Pass a dict of columns instead, as in `dict({tables[0]})`."
        ) from error
    needs_a_mask = isinstance(error, jax.errors.NonConcreteBooleanIndexError)
    if not needs_a_mask and not (
        isinstance(error, TypeError | IndexError) and "trace" in text.lower()
    ):
        return

    text, is_ours = re.subn(_TRACING_OURS, "", text)
    named = [leaf for leaf in operands if is_ours and f"`{leaf.name}`" in text]
    shared = [
        leaf
        for leaf, (_, dtype, _) in zip(operands, types, strict=True)
        if leaf.axis is None
        and (dtype == np.bool_ if needs_a_mask else leaf in named if named else leaf.is_number)
    ]
    if numbers := [leaf for leaf in shared if leaf.is_number]:
        parameters = tuple(dict.fromkeys(leaf.parameter for leaf in numbers))
        text += (
            f"\n\nShared numbers are traced: here, {_names(numbers)}. If one sets a shape or "
            f"steers Python code, make it static, as in static_argnames={parameters}."
        )
    if arrays := [leaf for leaf in shared if not leaf.is_number]:
        text += (
            f"\n\nShared arrays are traced, as under jax.jit: here, {_names(arrays)}. If the "
            "values of one set a shape or steer Python code, do not pass it, but close over "
            "it as a NumPy array."
        ) + " With jnp.where, a mask can stay an argument." * needs_a_mask
    error.args = (text,)


def _names(leaves: Sequence[Leaf]) -> str:
    return ", ".join(f"`{leaf.name}`" for leaf in leaves)
