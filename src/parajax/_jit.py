"""`jit`, for whole programs."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Self, TypeVar, overload

import jax

from ._base import _compat, _signals
from ._base._arrays import Array, PyTree
from ._base._cache import RecentCache
from ._base._checks import check_choice, check_count
from ._base._collector import seldom_collecting
from ._call._check import Check, check_job
from ._call._flat import name_of
from ._call._program import Arguments, LeftToJaxError, Parameters, TracedProgram
from ._call._wrapper import Wrapper
from ._core import (
    _autodiff,
    _choice,
    _devices,
    _engines,
    _explain,
    _launch,
    _log,
    _planner,
    _shared,
)
from ._core._devices import Context
from ._core._job import COMPILED, ENGINES, Engine, Task
from ._core._plan import Plan
from ._jaxprs import _context

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
Numbers = int | Iterable[int] | None
Names = str | Iterable[str] | None
Way = Callable[[Sequence[Array]], PyTree]  # from the leaves of a call's arguments to its result

_engine, _threads = map(_compat.environment_reader, ("PARAJAX_ENGINE", "PARAJAX_NUM_THREADS"))


class _NotGiven(tuple[()]):
    """No parameters. JAX tells that from an empty tuple, beside which it infers none."""

    __slots__ = ()


_NONE = _NotGiven()


@dataclasses.dataclass(frozen=True)
class JitOptions:
    """The options of `jit`. Those that `jax.jit` has too are None unless they were given."""

    static_argnums: Numbers = None
    static_argnames: Names = None
    donate_argnums: Numbers = None
    donate_argnames: Names = None
    max_devices: int | None = None
    engine: Engine = "auto"

    def jit(self, func: Callable[..., PyTree]) -> Any:
        given = list(vars(self).items())[:4]
        return _compat.jax_jit(func, **{name: x for name, x in given if x is not None})


class _Prepared(NamedTuple):
    program: TracedProgram
    task: Task
    context: Context


class Jitted(Wrapper, Generic[P, R]):
    """A function that `jit` has decorated."""

    def __init__(self, func: Callable[P, R], options: JitOptions) -> None:
        self._plain, self._options = options.jit(func), options
        super().__init__(func, options)
        own = getattr(func, "__dict__", {}).items()
        vars(self).update(
            (name, x) for name, x in own if not hasattr(self, name) and name[:1] != "_"
        )
        self._static = Parameters.of(func, options.static_argnums, options.static_argnames)
        self._donated = Parameters.of(func, options.donate_argnums, options.donate_argnames)
        settings = self._static, self._donated, options.max_devices, options.engine
        # False where `jax.jit` runs. As there, a function's new wrapper prepares nothing again.
        self._ways: RecentCache[Way | bool] = _shared.while_alive(func, RecentCache, *settings)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        given, way = self._bound + args, None
        try:
            arguments = Arguments.of(self._static, given, kwargs)
            way = self._ways.get(key := self._key(arguments))
        except Exception as error:  # `jax.jit` raises it in its own words, if it does at all
            _signals.raise_if_from_handler(error)
            way = self._left_to_jax(error) if isinstance(error, LeftToJaxError) else False
        if way is None:
            way = self._new_way(arguments, key)
        if isinstance(way, bool):
            with _context.in_program(True):
                return self._plain(*given, **kwargs)  # type: ignore[no-any-return]
        result: R = way(arguments.leaves)
        if self._donated.numbers or self._donated.names:
            _delete_donated(self._donated.among(given, kwargs), result)
        return result

    def plan(self, /, *args: P.args, **kwargs: P.kwargs) -> Plan:
        """Say how a call would run, without running it."""
        try:
            _, task, context = self._prepare(Arguments.of(self._static, self._bound + args, kwargs))
        except LeftToJaxError as error:
            self._left_to_jax(error)
            self._trace_plainly(args, kwargs)  # which raises if the call would
            return _explain.plain_plan(str(error))
        return _explain.plan(task, context._replace(compiles=False), ())

    def check(self, /, *args: P.args, **kwargs: P.kwargs) -> Check:
        """Run the call as it would run, and with plain XLA, and compare. It donates nothing."""
        arguments = Arguments.of(self._static, self._bound + args, kwargs)
        try:
            program, task, _ = self._prepare(arguments)
        except LeftToJaxError as error:
            self._left_to_jax(error)
            self._trace_plainly(args, kwargs)
            return Check(f"The call is jax.jit's, since {error}.", ())
        return check_job(task, program.operands(arguments.leaves), program.output_names)

    def lower(self, /, *args: PyTree, **kwargs: PyTree) -> Any:
        """Lower the call, as a jitted function's `lower` does. An engine's code is one step."""
        return self.trace(*args, **kwargs).lower()

    def trace(self, /, *args: PyTree, **kwargs: PyTree) -> Any:
        """Trace the call, as a jitted function's `trace` does."""
        try:
            _, task, context = self._prepare(Arguments.of(self._static, self._bound + args, kwargs))
            has_kernel = _planner.schedule(task.job, 1, context._replace(compiles=False)).kernel
        except LeftToJaxError as error:
            has_kernel = self._left_to_jax(error)  # type: ignore[assignment]
        if not has_kernel:
            return self._trace_plainly(args, kwargs)
        unbound = Jitted(*self._recipe) if self._bound else self
        return self._options.jit(unbound).trace(*self._bound, *args, **kwargs)

    def clear_cache(self) -> None:
        """Forget this function's traces, and the code that no other function is using."""
        self._ways.cache_clear()
        self._plain.clear_cache()
        _shared.cache.cache_clear()

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...

    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> "Jitted[Q, R]": ...

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._bind(instance)

    def _cache_size(self) -> int:
        """The programs that it has compiled. Tests that count compiles ask `jax.jit` for this."""
        ways = map(self._ways.get, self._ways.cache_keys())
        return int(self._plain._cache_size()) + sum(map(callable, ways))

    def _trace_plainly(self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> Any:
        with _context.in_program(True):
            return self._plain.trace(*self._bound, *args, **kwargs)

    def _key(self, arguments: Arguments) -> Hashable:
        modes = _context.transformations(), _context.looks_for_nans(), jax.config.jax_disable_jit
        return arguments.key(), _context.settings_key(), modes, _engine(), _threads()

    def _left_to_jax(self, error: LeftToJaxError) -> bool:
        """Raise if an engine was asked for that cannot run the call."""
        engine, source = _engines.requested(self._options.engine)
        if engine in COMPILED and error.is_refusal:
            raise _engines.RefusalError(source, str(error)) from None
        return False

    def _prepare(self, arguments: Arguments) -> _Prepared:
        """Trace a call. Raises `LeftToJaxError`."""
        resources, at_top_level = (
            _devices.resources(self._options.max_devices),
            _context.at_top_level(),
        )
        engine, source = _engines.requested(self._options.engine)
        if engine == "xla":
            raise LeftToJaxError(source)
        if jax.config.jax_disable_jit or _context.is_nested():
            raise LeftToJaxError("jit is disabled, or the call is inside a map", is_refusal=False)
        if "other" in _context.transformations():
            raise LeftToJaxError("an unusual transformation is active", is_refusal=False)
        if not jax.sharding.get_abstract_mesh().empty or jax.process_count() > 1:
            raise LeftToJaxError("a mesh is set, or several processes run")
        arguments.key()
        name, engine = name_of(self._recipe[0]), self._options.engine
        program = TracedProgram(self._plain, name, engine, arguments, self._donated)
        if program.job.effects and not at_top_level:
            raise LeftToJaxError("the function has effects, and is transformed", is_refusal=False)
        task = _planner.task(program.job, 1, resources, nested=False, is_tied=False)
        operands = program.operands(arguments.leaves)
        if at_top_level:
            context = _devices.at_top_level(task, operands)[0]
        else:
            context = _devices.in_trace(task, operands)
        try:
            _engines.check_setting(task.job, context, forced=False)
        except _engines.ObstacleError as error:
            raise LeftToJaxError(str(error)) from None
        return _Prepared(program, task, context)

    @seldom_collecting()
    def _new_way(self, arguments: Arguments, key: Hashable) -> Way | bool:
        try:
            program, task, context = self._prepare(arguments)
        except LeftToJaxError as error:
            return self._ways.put(key, self._left_to_jax(error))
        run: Callable[[Sequence[Array]], list[Array]] = functools.partial(_autodiff.run, task)
        if context.place == "call":
            entry, schedule = _log.Entry(task, key), _planner.schedule(task.job, 1, context)
            entry.write(schedule)
            if schedule.kernel is None:
                return self._ways.put(key, False)
            run = _launch.on_host(task, schedule, program.operands(arguments.leaves))
        elif _is_too_cheap(task, context):
            return self._ways.put(key, False)

        def way(leaves: Sequence[Array]) -> PyTree:
            return program.result(run(program.operands(leaves)))

        return way if program.captured else self._ways.put(key, way)


def _is_too_cheap(task: Task, context: Context) -> bool:
    """Whether a transformed program stays with JAX, which spares deriving a job for each pass."""
    if (
        _engines.requested(task.job.engine).engine != "auto"
        or "batch" in _context.transformations()
    ):
        return False
    alone = context._replace(place="call")
    return _choice.is_cheap(task.job, 1, alone, [1], _choice.on_xla(task.job, 1, alone))


def _delete_donated(donated: PyTree, result: PyTree) -> None:
    """Free the arrays whose memory `jax.jit` would have given to a result."""
    if _context.at_top_level():
        room = collections.Counter((y.shape, y.dtype) for y in jax.tree.leaves(result))
        for x in jax.tree.leaves(list(donated.values())):
            if isinstance(x, jax.Array) and room[x.shape, x.dtype] and not x.is_deleted():
                room[x.shape, x.dtype] -= 1
                x.delete()


@overload
def jit(
    fun: Callable[P, R],
    *,
    static_argnums: Numbers = _NONE,
    static_argnames: Names = _NONE,
    donate_argnums: Numbers = _NONE,
    donate_argnames: Names = _NONE,
    max_devices: int | None = None,
    engine: Engine = "auto",
) -> Jitted[P, R]: ...


@overload
def jit(
    fun: None = None,
    *,
    static_argnums: Numbers = _NONE,
    static_argnames: Names = _NONE,
    donate_argnums: Numbers = _NONE,
    donate_argnames: Names = _NONE,
    max_devices: int | None = None,
    engine: Engine = "auto",
) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...


def jit(
    fun: Callable[P, R] | None = None,
    *,
    static_argnums: Numbers = _NONE,
    static_argnames: Names = _NONE,
    donate_argnums: Numbers = _NONE,
    donate_argnames: Names = _NONE,
    max_devices: int | None = None,
    engine: Engine = "auto",
) -> Jitted[P, R] | Callable[[Callable[P, R]], Jitted[P, R]]:
    """Compile a whole program for all cores of a CPU.

    It gives the values of `jax.jit(fun)`. Large arrays are divided among threads, and the maps in
    the program get lanes and threads, whether `jax.vmap`, `lax.map` or `parajax.vmap` has made
    them. Where that is not possible, or not expected to be faster, it is `jax.jit`.

    Args:
        fun: A function of pytrees of arrays. Without it, the result is a decorator.
        static_argnums: As for `jax.jit`.
        static_argnames: As for `jax.jit`.
        donate_argnums: As for `jax.jit`.
        donate_argnames: As for `jax.jit`.
        max_devices: The most threads for parajax's own engines. By default, one for each core.
        engine: `"xla"` for `jax.jit`. `"simd"` and `"row"` take parajax's compiler, whose maps then
            have that engine's lanes, and raise `ValueError` if it cannot compile `fun`. `"auto"`
            takes what it expects to be fastest.

    Returns:
        The compiled function. Its `plan` method says how a call would run, and `check` compares
            its results with plain XLA's. `lower`, `trace` and `clear_cache` are like those of
            a jitted function.

    Example:
        ```python
        import jax
        import jax.numpy as jnp
        import parajax


        @parajax.jit(static_argnames="steps")
        def diffuse(heat, steps):
            def step(_, u):
                return sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1)) / 4

            return jax.lax.fori_loop(0, steps, step, heat)


        assert diffuse(jnp.zeros((256, 256)).at[0, 0].set(1), steps=2)[0, 0] == 0.25
        ```
    """
    if max_devices is not None:
        max_devices = check_count("max_devices", max_devices, "or None for all cores")
    check_choice("engine", engine, ENGINES)
    given: list[Any] = [static_argnums, static_argnames, donate_argnums, donate_argnames]
    # An iterator can be read only once.
    given = [tuple(x) if isinstance(x, Iterator) else None if x is _NONE else x for x in given]
    options = JitOptions(*given, max_devices=max_devices, engine=engine)  # type: ignore[misc]
    return functools.partial(Jitted, options=options) if fun is None else Jitted(fun, options)
