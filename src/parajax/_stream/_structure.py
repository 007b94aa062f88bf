"""A result's dicts, lists and tuples as JSON, so that it can be rebuilt without the function."""

import ast
import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

from .._base._arrays import HostArray, PyTree
from .._call._results import Output, Result

Json: TypeAlias = Any
_PLAIN = (str, int, float, bool, type(None))


@dataclasses.dataclass(frozen=True)
class _Slot:
    number: int


def describe(result: Result, outputs: Sequence[Output]) -> Json:
    leaves = list(result.statics)
    stored = [leaf for leaf in result.leaves if leaf.wanted is not None]
    for number, leaf in enumerate(stored):
        leaves[leaf.place] = _Slot(number)
    try:
        tree = _encode(result.tree, iter(leaves))
    except TypeError:
        tree = None
    axes = [0 if x.is_reduced else x.wanted for x in outputs]
    return {"tree": tree, "axes": axes, "dtypes": [x.dtype.name for x in outputs]}


def _encode(tree: PyTree, leaves: Any) -> Json:
    if (node := tree.node_data()) is None:
        leaf = next(leaves)
        return (
            {"output": leaf.number}
            if isinstance(leaf, _Slot)
            else {"value": leaf if type(leaf) in _PLAIN else None}
        )
    kind, keys = node
    children = [_encode(child, leaves) for child in tree.children()]
    if kind is dict and all(type(key) in _PLAIN for key in keys):
        return {"dict": list(map(list, zip(keys, children, strict=True)))}
    if kind in (list, tuple, type(None)):
        return {"value": None} if kind is type(None) else {kind.__name__: children}
    raise TypeError(kind)


def rebuild(tree: Json, names: Sequence[str], arrays: Sequence[HostArray]) -> PyTree:
    """The result in its own containers or, if they are of other kinds, a dict by output name."""
    return dict(zip(names, arrays, strict=True)) if tree is None else _decode(tree, arrays)


def _decode(tree: Json, arrays: Sequence[HostArray]) -> PyTree:
    ((kind, content),) = tree.items()
    if kind in ("output", "value"):
        return arrays[content] if kind == "output" else content
    if kind == "dict":
        return {key: _decode(child, arrays) for key, child in content}
    return {"list": list, "tuple": tuple}[kind](_decode(child, arrays) for child in content)


def from_names(names: Sequence[str]) -> Json:
    """Version 1 has only names, such as `result['a'][0]`. A sequence is taken to be a tuple."""
    try:
        return _nest(
            [(_keys(ast.parse(name, mode="eval").body), i) for i, name in enumerate(names)]
        )
    except (SyntaxError, ValueError, TypeError):
        return None


def _keys(node: ast.expr) -> tuple[object, ...]:
    if isinstance(node, ast.Subscript):
        return (*_keys(node.value), ast.literal_eval(node.slice))
    if isinstance(node, ast.Name):
        return ()
    raise TypeError(node)


def _nest(paths: Sequence[tuple[tuple[object, ...], int]]) -> Json:
    if len(paths) == 1 and not paths[0][0]:
        return {"output": paths[0][1]}
    groups: dict[object, list[tuple[tuple[object, ...], int]]] = {}
    for (key, *rest), number in paths:
        groups.setdefault(key, []).append((tuple(rest), number))
    children = list(map(_nest, groups.values()))
    if list(groups) == list(range(len(groups))):
        return {"tuple": children}
    return {"dict": list(zip(groups, children, strict=True))}
