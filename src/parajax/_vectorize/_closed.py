"""Telling, without running a function, that it would trace as it did before.

That holds for plain Python code which reaches only JAX and values that cannot change. Anything
else counts as open, which costs no more than a trace.
"""

import builtins
import dis
import functools
import sys
import types
from collections.abc import Hashable, Iterator

import jax
import numpy as np

from .._base._leaves import static_key

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes)
_PURE_BUILTINS = (
    "abs all any bool complex dict divmod enumerate float int isinstance len list map max min pow "
    "range reversed round slice sorted sum tuple zip"
).split()
_PURE = {id(getattr(builtins, name)) for name in _PURE_BUILTINS}
_OUTWARD = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "IMPORT_NAME", "LOAD_BUILD_CLASS")


class OpenError(Exception):
    """Something may have changed, or may have an effect outside."""


def snapshot(value: object, within: tuple[object, ...] = ()) -> Hashable:
    """Equal snapshots mean equal behaviour. Raises `OpenError`."""
    if type(value) in _CONSTANTS or isinstance(value, np.number | jax.Array):
        return repr(value) if isinstance(value, np.number) else static_key(value)
    if type(value) is tuple:
        return tuple(snapshot(item, within) for item in value)
    if id(value) in _PURE or _is_from_jax(value):
        return static_key(value)
    if type(value) is not types.FunctionType or vars(value):
        raise OpenError
    if value in within:
        return value
    if (names := _globals_of(value.__code__)) is None:
        raise OpenError
    try:
        scope = value.__globals__
        reached = (
            *(scope[x] if x in scope else vars(builtins)[x] for x in names),
            *(cell.cell_contents for cell in value.__closure__ or ()),
            value.__defaults__,
            *(value.__kwdefaults__ or {}).items(),
        )
    except (KeyError, ValueError):  # a name is not bound yet
        raise OpenError from None
    return value, value.__code__, snapshot(reached, (*within, value))


def _is_from_jax(value: object) -> bool:
    """Whether it is a module of JAX's or `math`, or something that one defines."""
    is_module = type(value) is types.ModuleType
    home = getattr(value, "__name__" if is_module else "__module__", None)
    if not isinstance(home, str) or home.partition(".")[0] not in ("jax", "math"):
        return False
    return is_module or getattr(sys.modules.get(home), getattr(value, "__name__", ""), 0) is value


@functools.lru_cache(maxsize=256)
def _globals_of(code: types.CodeType) -> tuple[str, ...] | None:
    """The globals that the code reads, or None if it reaches outward in another way."""
    names: dict[str, None] = {}
    for step in _instructions(code):
        if step.opname in _OUTWARD or (
            step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in code.co_freevars
        ):
            return None
        if step.opname == "LOAD_GLOBAL":
            names[step.argval] = None
    return tuple(names)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions(inner)


def check_plain(tree: jax.tree_util.PyTreeDef) -> None:
    """Raise `OpenError` if a pytree has nodes with methods of their own."""
    if (node := tree.node_data()) is not None and node[0] not in (tuple, list, dict, type(None)):
        raise OpenError
    for child in tree.children():
        check_plain(child)
