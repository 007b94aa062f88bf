"""From a call's pytrees to mapped, shared and static leaves, and back."""

import dataclasses
import inspect
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from .._base import _leaves
from .._base._arrays import Array, DType, PyTree, Shape, without_axis
from .._base._cache import RecentCache
from ._options import InAxes, Options

_Parameter = inspect.Parameter
_POSITIONAL = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)


class Argument(NamedTuple):
    """One argument of a call, matched to its parameter."""

    name: str
    parameter: str  # differs from `name` for the items of `*args` and `**kwargs`
    position: int | None  # where it would go if it were passed by position
    value: PyTree


class Parameters:
    """A function's parameters. One with no signature counts as taking anything."""

    def __init__(self, func: Callable[..., PyTree]) -> None:
        try:
            self.all = dict(inspect.signature(func).parameters)
        except (TypeError, ValueError):
            self.all = {
                "args": _Parameter("args", _Parameter.VAR_POSITIONAL),
                "kwargs": _Parameter("kwargs", _Parameter.VAR_KEYWORD),
            }
        by_kind = {parameter.kind: name for name, parameter in self.all.items()}
        self.positional = [name for name, p in self.all.items() if p.kind in _POSITIONAL]
        self.more_positional = by_kind.get(_Parameter.VAR_POSITIONAL)
        self.more_keywords = by_kind.get(_Parameter.VAR_KEYWORD)

    def check_names(self, option: str, names: Iterable[str], *, exact: bool = False) -> None:
        """Refuse names that are not parameters. Unless `exact`, `**kwargs` takes any name."""
        unknown = [name for name in names if name not in self.all]
        if unknown and (exact or self.more_keywords is None):
            raise ValueError(
                f"unknown parameter(s) in {option}: {unknown}. The function has {list(self.all)}."
            )

    def match(self, args: Sequence[PyTree], kwargs: Mapping[str, PyTree]) -> Iterator[Argument]:
        """The arguments, in the order in which JAX flattens `(args, kwargs)`."""
        named = len(self.positional)
        for i, value in enumerate(args):
            if i < named:
                yield Argument(self.positional[i], self.positional[i], i, value)
            else:
                rest = self.more_positional or "args"
                yield Argument(f"{rest}[{i - named}]", rest, i, value)
        for name, value in sorted(kwargs.items()):
            kind = self.all[name].kind if name in self.all else None
            position = None
            if kind is _Parameter.POSITIONAL_OR_KEYWORD:
                position = self.positional.index(name)
            known = position is not None or kind is _Parameter.KEYWORD_ONLY
            yield Argument(name, name if known else self.more_keywords or name, position, value)


class Leaf(NamedTuple):
    """Where a leaf is among the flattened arguments, and how it is used."""

    place: int
    name: str
    parameter: str
    axis: int | None = None  # of the rows, if it is mapped
    is_number: bool = False
    is_table: bool = False
    named_static: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class CallStructure:
    """What all calls with the same pytree structure and kinds of leaves have in common."""

    tree: PyTree
    operands: tuple[Leaf, ...]  # mapped and shared
    statics: tuple[Leaf, ...]
    # The parameters that follow the positional arguments and are passed by position too, each
    # with its default. `jax.vmap` would map a keyword argument whatever its `in_axes` say.
    by_position: tuple[tuple[str, PyTree], ...]

    def rebuild(
        self, operands: Sequence[Array], statics: Sequence[object]
    ) -> tuple[tuple[PyTree, ...], dict[str, PyTree]]:
        leaves: list[object] = [None] * self.tree.num_leaves
        for leaf, value in zip(self.operands + self.statics, [*operands, *statics], strict=True):
            leaves[leaf.place] = value
        args, kwargs = self.tree.unflatten(leaves)
        return (*args, *(kwargs.pop(name, default) for name, default in self.by_position)), kwargs


class Call(NamedTuple):
    """The leaves of one call."""

    structure: CallStructure
    operands: list[Array]
    statics: list[object]
    rows: int = 0  # on which all mapped arguments agree

    def types(self) -> list[tuple[Shape, DType, bool]]:
        """Each operand's shape, dtype and whether its type is weak."""
        return [
            (x.shape, x.dtype, leaf.is_number or getattr(x, "weak_type", False))
            for leaf, x in zip(self.structure.operands, self.operands, strict=True)
        ]

    def key(self, *, with_rows: bool = True) -> Hashable:
        """A key that is equal for calls that can share a program or, without the rows, a trace."""
        types = self.types()
        if not with_rows:
            types = [
                (shape if leaf.axis is None else without_axis(shape, leaf.axis), dtype, weak)
                for leaf, (shape, dtype, weak) in zip(self.structure.operands, types, strict=True)
            ]
        return self.structure, tuple(types), tuple(map(_leaves.static_key, self.statics))

    def counted(self, axis_size: int | None = None) -> "Call":
        """The call with its number of rows."""
        sizes = [] if axis_size is None else [("axis_size", axis_size)]
        for leaf, x in zip(self.structure.operands, self.operands, strict=True):
            if leaf.axis is None:
                continue
            if not -len(shape := x.shape) <= leaf.axis < len(shape):
                raise ValueError(
                    f"`{leaf.name}` has shape {tuple(shape)}, so it has no axis {leaf.axis} to "
                    f"map over. Give it a row axis. {self._how_to_share(leaf)}"
                )
            sizes.append((leaf.name, shape[leaf.axis]))
        if not sizes:
            raise ValueError(
                "no arguments to map over: pass at least one array with an axis of rows, "
                "and give it an integer in in_axes."
            )
        if odd := [name for name, size in sizes if size != sizes[0][1]]:
            listed = ", ".join(f"`{name}` has {size} rows" for name, size in sizes)
            leaf = next(leaf for leaf in self.structure.operands if leaf.name == odd[0])
            raise ValueError(
                f"mismatched sizes for mapped axes: {listed}.\n{self._how_to_share(leaf)}"
            )
        return Call(self.structure, self.operands, self.statics, sizes[0][1])

    def _how_to_share(self, leaf: Leaf) -> str:
        others = {
            other.parameter: other.axis
            for other in self.structure.operands
            if other.axis is not None and other.parameter != leaf.parameter
        }
        remedy = f"pass in_axes={others}".replace("'", '"') if others else "give it None in in_axes"
        return f"If every row should see all of `{leaf.name}`, {remedy}."


class Flattener:
    """Flattens the arguments of one function. The signature is bound once per `CallStructure`.

    If `lenient`, whatever is not an array or a number is static.
    """

    def __init__(
        self, func: Callable[..., PyTree], options: Options, *, lenient: bool = False
    ) -> None:
        self._lenient, self._like_vmap = lenient, options.one_row is not None
        self._parameters = parameters = Parameters(func)
        self._in_axes = in_axes = options.in_axes
        self._static_names = options.static_argnames
        self._structures: RecentCache[CallStructure] = RecentCache()
        parameters.check_names("static_argnames", options.static_argnames)
        if isinstance(in_axes, dict):
            parameters.check_names("in_axes", in_axes)
        most = len(parameters.positional)
        if isinstance(in_axes, tuple) and len(in_axes) > most and not parameters.more_positional:
            raise ValueError(
                f"in_axes has {len(in_axes)} entries, but the function has {most} positional "
                f"parameter(s): {parameters.positional}. Give one entry for each."
            )

    def flatten(
        self,
        args: tuple[PyTree, ...],
        kwargs: dict[str, PyTree],
        *,
        method: bool = False,
        lazy: bool = False,
    ) -> Call:
        """Flatten a call. With `method`, `args[0]` is `self`; with `lazy`, rows are left unread."""
        leaves, tree = jax.tree.flatten((args, kwargs))
        key = (method, tree, *map(type, leaves))
        structure = self._structures.get(key) or self._structures.put(
            key, self._structure(args, kwargs, tree, method)
        )
        operands = [
            leaves[leaf.place]
            if lazy and leaf.axis is not None and _leaves.can_read_by_slices(leaves[leaf.place])
            else _leaves.as_array(leaves[leaf.place], leaf.name)
            for leaf in structure.operands
        ]
        return Call(structure, operands, [leaves[leaf.place] for leaf in structure.statics])

    def _structure(
        self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree], tree: PyTree, method: bool
    ) -> CallStructure:
        in_axes = self._in_axes
        if method and isinstance(in_axes, tuple) and self._leaves_out_self(in_axes):
            in_axes = (None, *in_axes)
        operands: list[Leaf] = []
        statics: list[Leaf] = []
        for argument in self._parameters.match(args, kwargs):
            named_static = {argument.name, argument.parameter} & set(self._static_names)
            prefix = None if named_static else self._prefix(in_axes, argument, len(args))
            by_keyword = argument.position is None or argument.position >= len(args)
            if (
                self._like_vmap
                and by_keyword
                and not named_static
                and not isinstance(in_axes, tuple | dict)
            ):
                prefix = 0
            axes = spread(prefix, argument.value, f"in_axes for `{argument.name}`")
            paths = jax.tree.leaves_with_path(argument.value)
            for (path, value), axis in zip(paths, axes, strict=True):
                name = argument.name + jax.tree_util.keystr(path)
                parameter = argument.name if argument.position is None else argument.parameter
                leaf = Leaf(len(operands) + len(statics), name, parameter)
                if named_static:
                    _check_hashable(value, name)
                elif _leaves.is_array(value) or _leaves.is_number(value):
                    operands.append(_operand(leaf, value, axis))
                    continue
                elif not (self._lenient or (method and argument.position == 0)):
                    _check_static(value, leaf)
                statics.append(leaf._replace(named_static=bool(named_static)))
        # Where all is mapped along the first axis, position and keyword already mean the same.
        plain = (in_axes == 0 and not statics) or self._lenient or self._like_vmap
        by_position = () if plain else tuple(self._by_position(in_axes, len(args), kwargs))
        # Calls that differ only in the class of an array share a structure, and so a program.
        key = (tree, tuple(operands), tuple(statics))
        return self._structures.get(key) or self._structures.put(
            key, CallStructure(*key, by_position)
        )

    def _leaves_out_self(self, in_axes: tuple[PyTree, ...]) -> bool:
        short = len(in_axes) < len(self._parameters.positional)
        return short and bool(in_axes) and in_axes[0] is not None

    @staticmethod
    def _prefix(in_axes: InAxes, argument: Argument, positional: int) -> PyTree:
        if isinstance(in_axes, dict):
            return in_axes.get(argument.name, in_axes.get(argument.parameter))
        if not isinstance(in_axes, tuple):
            return in_axes
        if positional > len(in_axes):
            raise ValueError(
                f"in_axes has {len(in_axes)} entries, but the call has {positional} positional "
                "arguments. Give one entry for each, with None for a shared one."
            )
        covered = argument.position is not None and argument.position < len(in_axes)
        return in_axes[argument.position] if covered else 0  # type: ignore[index]

    def _by_position(
        self, in_axes: InAxes, given: int, kwargs: Mapping[str, PyTree]
    ) -> Iterator[tuple[str, PyTree]]:
        counted = len(in_axes) if isinstance(in_axes, tuple) else None
        for name in self._parameters.positional[given:counted]:
            default = self._parameters.all[name].default
            if name not in kwargs and (counted is None or default is _Parameter.empty):
                return
            yield name, default


_flatteners: RecentCache[Flattener] = RecentCache(64)


def flattener_of(func: Callable[..., PyTree], options: Options) -> Flattener:
    """A function's flattener. Plain ones with the same code share it, as a loop's lambdas do."""
    is_plain = type(func) is types.FunctionType and not (vars(func) or func.__kwdefaults__)
    # Defaults matter only where the function of a batch gets them by position.
    if not is_plain or (func.__defaults__ and options.one_row is None):
        return Flattener(func, options)
    key = func.__code__, repr(options.in_axes), options.static_argnames, options.one_row is None
    if not all(x is None or type(x) is int for x in _entries(options.in_axes)):
        return Flattener(func, options)
    return _flatteners.fetch(key, lambda: Flattener(func, options))


def _entries(in_axes: InAxes) -> Iterable[object]:
    return (
        in_axes.values()
        if isinstance(in_axes, dict)
        else in_axes
        if isinstance(in_axes, tuple)
        else [in_axes]
    )


def spread(prefix: PyTree, tree: PyTree, what: str) -> list[PyTree]:
    """Repeat each entry of a pytree prefix once for every leaf of `tree` below it."""
    structure: Any
    entries, structure = jax.tree.flatten(prefix, is_leaf=lambda entry: entry is None)
    try:
        subtrees = structure.flatten_up_to(tree)
    except (TypeError, ValueError):
        raise ValueError(
            f"{what} is {prefix!r}, which is not a pytree prefix of {jax.tree.structure(tree)}. "
            "Give it the same structure, or a single value."
        ) from None
    pairs = zip(entries, subtrees, strict=True)
    return [entry for entry, subtree in pairs for _ in jax.tree.leaves(subtree)]


def _operand(leaf: Leaf, value: PyTree, axis: int | None) -> Leaf:
    number = not _leaves.is_array(value)
    if number and axis is not None:
        raise ValueError(
            f"`{leaf.name}` is the number {value!r}, which has no rows to map over. Turn a list "
            "of numbers into an array with jnp.asarray. To give every row the same value, share "
            f"it: give `{leaf.parameter}` None in in_axes."
        )
    return leaf._replace(
        axis=None if axis is None else int(axis),
        is_number=number,
        is_table=hasattr(value, "columns"),
    )


def _check_static(value: PyTree, leaf: Leaf) -> None:
    if not _leaves.is_static(value):
        raise TypeError(
            f"`{leaf.name}` is a {type(value).__name__}, which JAX cannot trace. If it is "
            f'hashable, pass static_argnames="{leaf.parameter}"; if it holds arrays, register '
            "its class as a pytree."
        )


def _check_hashable(value: PyTree, name: str) -> None:
    if not _leaves.is_hashable(value):
        raise TypeError(
            f"`{name}` is in static_argnames, but its type, {type(value).__name__}, is not "
            "hashable. Share an array with None in in_axes; make a dataclass frozen."
        )
