"""The front end for a whole program. `jax.jit` traces it, and runs it where no engine does."""

import inspect
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._base import _compat, _leaves, _signals
from .._base._arrays import Array, PyTree
from .._core import _devices, _programs
from .._core._job import Engine
from .._jaxprs import _context, _sizes, _walk
from .._jaxprs._freeze import frozen
from .._jaxprs._walk import Jaxpr
from ._results import key_spec

_NUMBERS = bool, int, float, complex
_SPREAD_OVER_DEVICES = "shard_map", "xla_pmap", "reshard"
_MAY_PLACE = "device_put", "jit", "sharding_constraint"


class LeftToJaxError(Exception):
    """Why a call is `jax.jit`'s, which may also be to raise an error of its own.

    It `is_refusal` unless the call is right there even if an engine has been asked for.
    """

    def __init__(self, reason: str, *, is_refusal: bool = True) -> None:
        super().__init__(reason)
        self.is_refusal = is_refusal


class Parameters(NamedTuple):
    """Some of a function's parameters, by position and by name."""

    numbers: tuple[int, ...]
    names: tuple[str, ...]

    @classmethod
    def of(
        cls,
        func: Callable[..., object],
        numbers: int | Iterable[int] | None,
        names: str | Iterable[str] | None,
    ) -> "Parameters":
        """As in JAX, one of the two that is None follows from the other."""
        own_numbers = (
            tuple(numbers) if isinstance(numbers, Iterable) else (numbers,) * (numbers is not None)
        )
        own_names = (names,) if isinstance(names, str) else tuple(names or ())
        if (numbers is None) != (names is None):
            with _signals.suppress(TypeError, ValueError):  # it may have no signature
                listed = enumerate(inspect.signature(func).parameters.values())
                either = {i: x.name for i, x in listed if x.kind == x.POSITIONAL_OR_KEYWORD}
                if names is None:
                    own_names = tuple(name for i, name in either.items() if i in own_numbers)
                else:
                    own_numbers = tuple(i for i, name in either.items() if name in own_names)
        return cls(tuple(map(int, own_numbers)), own_names)  # type: ignore[arg-type]

    def among(self, args: Sequence[PyTree], kwargs: dict[str, PyTree]) -> dict[int | str, PyTree]:
        """The arguments of a call that are for them."""
        places = sorted({i % len(args) for i in self.numbers if -len(args) <= i < len(args)})
        return {i: args[i] for i in places} | {x: kwargs[x] for x in self.names if x in kwargs}


class Arguments(NamedTuple):
    """A call's arguments, as arrays and all else."""

    leaves: list[Array]
    tree: Any  # of the positional arguments and the keywords, with None for each static one
    statics: dict[int | str, PyTree]

    @classmethod
    def of(
        cls, static: Parameters, args: Sequence[PyTree], kwargs: dict[str, PyTree]
    ) -> "Arguments":
        statics = static.among(args, kwargs) if static.numbers or static.names else {}
        if statics:
            args = [None if i in statics else x for i, x in enumerate(args)]
            kwargs = {name: None if name in statics else x for name, x in kwargs.items()}
        return cls(*jax.tree_util.tree_flatten((args, kwargs)), statics)

    def key(self) -> Hashable:
        """All that a trace and a plan depend on."""
        key: list[Any] = [self.tree, *((i, type(x), x) for i, x in self.statics.items())]
        plain = _compat.array_class()
        for x in self.leaves:
            if (kind := type(x)) is plain:
                key += x.aval, x.committed and x.sharding
            elif kind in _NUMBERS:
                key.append(kind)
            elif kind is np.ndarray or isinstance(x, np.generic):
                key.append((x.shape, x.dtype))
            elif isinstance(x, jax.core.Tracer) and not _context.is_ref(x):
                key.append(jax.typeof(x))
            elif isinstance(x, jax.Array | jax.ShapeDtypeStruct) and not _context.is_ref(x):
                key += jax.typeof(x), _devices.committed_sharding(x)
            elif _compat.is_typed_literal(x):
                key.append((kind, jax.typeof(x)))
            else:
                raise LeftToJaxError(f"an argument has the type {kind.__name__}", is_refusal=False)
        return tuple(key)

    def are_among(self, parameters: Parameters) -> list[bool]:
        """Whether each leaf belongs to one of these."""
        args, kwargs = self.tree.children()
        names = sorted(kwargs.node_data()[1])
        chosen = parameters.among(args.children(), dict.fromkeys(names))
        trees = (*enumerate(args.children()), *zip(names, kwargs.children(), strict=True))
        return [at in chosen for at, tree in trees for _ in range(tree.num_leaves)]

    def given(self, leaves: Sequence[Array]) -> tuple[list[PyTree], dict[str, PyTree]]:
        args, kwargs = self.tree.unflatten(leaves)
        args = [self.statics.get(i, x) for i, x in enumerate(args)]
        return args, {name: self.statics.get(name, x) for name, x in kwargs.items()}


class TracedProgram:
    """A function for one type of call.

    Its job takes what it needs of the arguments' leaves, and of the tracers that it closes over.
    """

    def __init__(
        self,
        jitted: Callable[..., PyTree],
        name: str,
        engine: Engine,
        arguments: Arguments,
        donated: Parameters,
    ) -> None:
        types, self._generators = [], []
        for x in arguments.leaves:
            spec, generator = _plain_type(x)
            types.append(spec)
            self._generators.append(generator)
        results: list[Any] = []

        def flat(*operands: Array) -> list[Array]:
            args, kwargs = arguments.given(_leaves.with_keys(operands, self._generators))
            named, tree = jax.tree_util.tree_flatten_with_path(jitted(*args, **kwargs))
            for _, y in named:
                _plain_type(y)
            names = [f"result{jax.tree_util.keystr(path)}" for path, _ in named]
            results[:] = tree, names, [_leaves.generator_of(y) for _, y in named]
            return [_leaves.without_keys(y) for _, y in named]

        jaxpr, consts = _context.trace_program(flat, types)
        self._tree, self.output_names, self._result_generators = results
        _check_placement(jaxpr, [*arguments.leaves, *consts])
        if any(map(_context.is_ref, consts)):
            raise LeftToJaxError("the function closes over a mutable array")
        jaxpr, consts = frozen(jaxpr, consts, ())
        traced = [isinstance(x, jax.core.Tracer) for x in consts]
        self.captured = [x for x, own in zip(consts, traced, strict=True) if own]
        if self.captured:
            if any(_plain_type(x)[1] is not None for x in self.captured):
                jaxpr = _taking_key_data(jaxpr, consts, traced, types)
            order = sorted(range(len(consts)), key=traced.__getitem__)
            fixed, first = len(consts) - len(self.captured), [jaxpr.invars[i] for i in order]
            jaxpr = jaxpr.replace(
                invars=[*first[:fixed], *jaxpr.invars[len(consts) :], *first[fixed:]]
            )
            consts = [consts[i] for i in order[:fixed]]
        jaxpr, self._needed = _walk.without_unused(jaxpr, [True] * len(jaxpr.outvars), len(consts))
        self._is_plain = all(self._needed) and not (self.captured or any(self._generators))
        flags = tuple(itertools.compress(arguments.are_among(donated), self._needed))
        self.job = _programs.job_of(
            re.sub(r"\W", "", name) or "function", engine, jaxpr, consts, flags
        )

    def operands(self, leaves: Sequence[Array]) -> Sequence[Array]:
        """The job's inputs."""
        if self._is_plain:
            return leaves
        needed = itertools.compress((*leaves, *self.captured), self._needed)
        return list(map(_leaves.without_keys, needed))

    def result(self, outputs: Sequence[Array]) -> PyTree:
        return self._tree.unflatten(_leaves.with_keys(outputs, self._result_generators))


def _taking_key_data(
    jaxpr: Jaxpr, consts: Sequence[Array], traced: Sequence[bool], types: Sequence[Array]
) -> Jaxpr:
    """The jaxpr with plain data in place of each constant that is a traced key."""
    pairs = [
        _plain_type(x) if own else (jax.typeof(x), None)
        for x, own in zip(consts, traced, strict=True)
    ]
    generators = [*(x for _, x in pairs), *[None] * len(types)]

    def call(*operands: Array) -> list[Array]:
        return list(jax.core.eval_jaxpr(jaxpr, (), *_leaves.with_keys(operands, generators)))

    found, more = _context.trace_program(call, [*(x for x, _ in pairs), *types])
    if more:
        raise LeftToJaxError("the function closes over a traced key")
    return found


def _plain_type(x: Array) -> tuple[Any, object]:
    """The type of an array's data, and its generator if it holds keys."""
    try:
        aval = jax.typeof(x)
    except (TypeError, ValueError, OverflowError) as error:
        _signals.raise_if_from_handler(error)
        raise LeftToJaxError("an argument is no array", is_refusal=False) from None
    if not isinstance(aval, jax.core.ShapedArray) or aval.dtype == jax.dtypes.float0:
        raise LeftToJaxError(f"an argument or a result has the type {aval}")
    if not aval.sharding.mesh.empty:
        raise LeftToJaxError("an array is sharded")
    if _sizes.is_symbolic(aval.shape):
        raise LeftToJaxError("a shape is symbolic", is_refusal=False)
    if _leaves.is_key(aval.dtype):
        spec, generator = key_spec(aval.shape, aval.dtype, False)
        return jax.core.ShapedArray(spec.shape, spec.dtype), generator
    if not isinstance(aval.dtype, np.dtype):
        raise LeftToJaxError(f"an array has the dtype {aval.dtype}")
    return aval, None


def _check_placement(jaxpr: Jaxpr, arrays: Sequence[Array]) -> None:
    """Raise unless all arrays lie in one device's usual memory, and the program moves none."""
    concrete = (x for x in (*arrays, *_walk.constants(jaxpr)) if not isinstance(x, jax.core.Tracer))
    shardings = [x for x in map(_devices.committed_sharding, concrete) if x is not None]
    devices: set[Any] = {device for x in shardings for device in x.device_set}
    if len(devices) > 1 or any(
        x.memory_kind != y.default_memory().kind for x in shardings for y in devices
    ):
        raise LeftToJaxError("an array is sharded, or lies apart from the others")
    left = [jaxpr]
    while left:
        for eqn in (x for x in left.pop().eqns if x.primitive.name != "parallelize"):
            values = (y for x in eqn.params.values() for y in (x if isinstance(x, tuple) else [x]))
            name = eqn.primitive.name
            if name in _SPREAD_OVER_DEVICES or (
                name in _MAY_PLACE and any(map(_is_placement, values))
            ):
                raise LeftToJaxError(
                    f"the function places arrays on devices, at {_walk.quote(eqn)}"
                )
            left += _walk.inner_jaxprs(eqn)


def _is_placement(value: object) -> bool:
    if isinstance(value, jax.NamedSharding):
        return not value.mesh.empty
    return isinstance(value, jax.sharding.Sharding | jax.Device) or value is jax.memory.Space.Host
