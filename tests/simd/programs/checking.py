"""Running a program on an engine, and deciding whether its results are right."""

import contextlib
import functools
import itertools
import logging
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from on_engine import RefusedError, StandInError, call_on_engine, eagerly, on_threads
from processors import imitate

import parajax

from . import source
from .program import CORNER, LAW, ROUNDED

_UNITS = 32  # in the last place of a row's largest number, which need no explanation
_DISTURBANCES = 8
_RAISED = "raised"


class Failure(NamedTuple):
    kind: str
    detail: str


def failure_of(error):
    kinds = {RefusedError: "refused", StandInError: "ran on XLA"}
    first_line = str(error).strip().partition("\n")[0][:200]
    return Failure(kinds.get(type(error), f"raised {type(error).__name__}"), first_line)


@functools.cache
def _quick_options():
    """XLA compiles several times as fast with these, of which each version knows only some."""
    wanted = {
        "xla_backend_optimization_level": 0,
        "xla_llvm_disable_expensive_passes": True,
        "xla_cpu_use_fusion_emitters": False,
        "xla_cpu_parallel_codegen_split_count": 1,
    }
    known = {}
    for name, value in wanted.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.jit(abs).lower(1).compile({name: value})
            known[name] = value
    return known


def load(text, **names):
    exec(text, names)
    return names


@contextlib.contextmanager
def _quiet_callbacks():
    """JAX logs a traceback for each error of `error_if`."""
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _forget_error():
    """`effects_barrier` raises a device's last callback error, until another callback has run."""
    for device in jax.local_devices():
        _harmless_callback(jax.device_put(np.int32(0), device))


@jax.jit
def _harmless_callback(x):
    jax.debug.callback(lambda _: None, x)


def _results(compute):
    try:
        return [np.asarray(x) for x in compute()]
    except Exception as error:
        if source.ERROR in str(error):
            _forget_error()
            return _RAISED
        raise


def _references(row, in_axes, args):
    """From the cheapest on. XLA's optimizations get a few programs wrong, so last is without."""
    batched = jax.vmap(row, in_axes)
    yield _results(lambda: jax.jit(batched, compiler_options=_quick_options())(*args))
    yield _results(lambda: jax.jit(batched)(*args))
    yield _results(lambda: batched(*map(jnp.asarray, args)))


def _row_maximum(x):
    return np.abs(x).max(tuple(range(1, x.ndim)), keepdims=True)


def _spreads(program):
    """How far each row's results move if every rounded value is a little off.

    That covers cancellation, chaos and ties, without a bound that would hide faults elsewhere.
    """
    single = any(
        x.dtype in ("float32", "complex64") for step in program.body.walk() for x in step.targets
    )
    amount = 4 * float(np.finfo("float32" if single else "float64").eps)

    def run(trial):
        calls = itertools.count()

        def disturb(x):
            phase = jnp.arange(x.size).reshape(x.shape) * 78.233 + next(calls) * 12.9898
            noise = jnp.sin((phase + 1) * trial) * (1 + abs(jax.lax.stop_gradient(x)).max())
            return x + (amount * noise * (1 + 1j if jnp.iscomplexobj(x) else 1)).astype(x.dtype)

        names = load(source.definitions(program, disturb=True), disturb=disturb)
        return jax.vmap(names["row"], names["in_axes"])(*names["args"])

    compiled = jax.jit(run, compiler_options=_quick_options())
    plain, *others = (_results(functools.partial(compiled, float(i))) for i in range(_DISTURBANCES))
    return [
        np.max([_row_maximum(other[i] - x) for other in others], 0) if value.kind == ROUNDED else 0
        for i, (value, x) in enumerate(zip(program.body.results, plain, strict=True))
    ]


def _agreement(value, actual, expected, spread):
    if value.kind == LAW:
        return actual
    if value.kind == CORNER:
        close = np.isclose(actual, expected, 1e-5, 1e-36, equal_nan=True)
        # What a complex function gives where it overflows is not specified.
        return close | (value.is_complex & ~np.isfinite(expected))
    if value.kind != ROUNDED:
        return actual == expected
    allowed = _UNITS * np.finfo(expected.dtype).eps * (1 + _row_maximum(expected)) + 8 * spread
    return np.abs(actual - expected) <= allowed


def _compare(program, actual, expected, spreads=None):
    """A failure and the kind of value that has it, or `None`."""
    if actual is _RAISED or expected is _RAISED:
        who = "the engine" if actual is _RAISED else "XLA"
        return None if actual is expected else (Failure("error", f"only {who} raises"), None)
    for i, (value, a, b) in enumerate(zip(program.body.results, actual, expected, strict=True)):
        declared = (program.rows, *value.shape), value.dtype
        assert (b.shape, b.dtype.name) == declared, f"the generator is wrong about {value.name}"
        if (a.shape, a.dtype.name) != declared:
            return Failure("wrong", f"{value.name} is {a.dtype}{list(a.shape)}"), None
        agree = _agreement(value, a, b, spreads[i] if spreads else 0)
        if not agree.all():
            place = tuple(np.argwhere(~agree)[0].tolist())
            right = True if value.kind == LAW else b[place]
            detail = f"{value.name}{list(place)} is {a[place]} for {right}"
            kind = value.kind if value.kind in (LAW, CORNER) else "wrong"
            return Failure(kind, f"{detail}; {(~agree).sum()} of {agree.size} differ"), value.kind
    return None


def _judge(program, actual, references, find_spreads):
    spreads, failures = None, []
    for expected in references:
        found = _compare(program, actual, expected, spreads)
        if found and found[1] == ROUNDED and spreads is None:
            spreads = find_spreads()
            found = _compare(program, actual, expected, spreads)
        if found is None:
            return None
        failures.append(found[0])
        if found[1] == LAW:
            break
    return failures[:2][-1]  # against the usual XLA, if that was asked


def _bits(x):
    if x.dtype.kind in "fc":
        x = np.where(np.isnan(x), np.nan, x)  # a NaN's sign and payload mean nothing
    return x.tobytes()


def _compare_batches(program, actual, other, places):
    for value, x, y in zip(program.body.results, actual, other, strict=True):
        if _bits(x[places]) != _bits(y):
            sizes = f"{program.rows} and {program.other_rows} rows"
            return Failure("batch size", f"{value.name} has other bits at {sizes}")
    return None


def compare_threads(results):
    """A failure unless the results on each number of threads have the same bits."""
    if any(list(map(_bits, other)) != list(map(_bits, results[0])) for other in results[1:]):
        return Failure("threads", "the bits depend on the number of threads")
    return None


def _check_in_jit(program, engine, names, judge):
    """The compiler has to find the map in what `jax.vmap` has made of the row."""
    func, args, results = jax.vmap(names["row"], names["in_axes"]), names["args"], []

    def compute():
        with eagerly():
            results.extend(on_threads(func, args, engine))
        return results[0]

    try:
        actual = _results(compute)
    except Exception as error:
        jax.eval_shape(func, *args)  # an invalid program is not a fault
        return failure_of(error)
    return judge(actual) or compare_threads(results)


def _check(program, engine, names, judge):
    row, args, in_axes = names["row"], names["args"], names["in_axes"]
    func, other = eval(source.engine_call(program, engine), names), None
    try:
        actual = _results(lambda: call_on_engine(func, args, engine))
        if program.other_rows and actual is not _RAISED:
            exec(source.other_batch(program), names)
            other = call_on_engine(func, names["other_args"], engine)
    except Exception as error:
        jax.eval_shape(jax.vmap(row, in_axes), *args)  # an invalid program is not a fault
        return failure_of(error)
    failure = judge(actual)
    if failure is None and other is not None:
        return _compare_batches(program, actual, other, names["places"])
    return failure


def check(program, engine, confirm=True, processors=(), in_jit=False):
    """A `Failure`, or `None`. Without `confirm`, only the quickest reference is asked.

    If `processors` are named, it imitates each in turn, and XLA's results serve them all.
    """
    with jax.enable_x64(program.x64), np.errstate(all="ignore"), _quiet_callbacks():
        names = load(source.definitions(program), parajax=parajax)
        references = _references(names["row"], names["in_axes"], names["args"])
        copies = list(
            itertools.tee(
                itertools.islice(references, None if confirm else 1), len(processors) or 1
            )
        )
        spreads = functools.cache(lambda: _spreads(program))

        def judge(actual):
            return _judge(program, actual, copies.pop(), spreads)

        if in_jit:
            return _check_in_jit(program, engine, names, judge)
        if not processors:
            return _check(program, engine, names, judge)
        for processor in processors:
            imitate(processor)
            if failure := _check(program, engine, names, judge):
                return failure._replace(detail=f"on {processor}, {failure.detail}")
        return None
