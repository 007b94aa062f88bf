"""Writing a program as Python. The text that is checked is the text that is reported."""

from .program import LAW, ROUNDED

ERROR = "a planted error"

_IMPORTS = """\
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.random import default_rng as rng
"""


def _names(values):
    return ", ".join(x.name for x in values)


def _tuple(values):
    return f"({_names(values)}{',' * (len(values) == 1)})"


def _disturbances(values, disturb):
    return [f"{x.name} = disturb({x.name})" for x in values if disturb and x.kind == ROUNDED]


def _function(name, block, disturb, opening=()):
    lines = list(opening)
    for step in block.steps:
        functions = {f"f{i}": f"{step.targets[0].name}_{i}" for i in range(len(step.blocks))}
        for inner_name, inner in zip(functions.values(), step.blocks, strict=True):
            lines += _function(inner_name, inner, disturb)
        expression = step.template.format(*(x.name for x in step.operands), **functions)
        targets = _tuple(step.targets) if step.blocks else _names(step.targets)
        lines += [f"{targets} = {expression}", *_disturbances(step.targets, disturb)]
    lines.append(f"return {_tuple(block.results)}")
    return [f"def {name}({_names(block.params)}):", *(f"    {line}" for line in lines)]


def can_raise(program):
    return any("error_if" in step.template for step in program.body.walk())


def definitions(program, disturb=False):
    """Defines `row`, `args` and `in_axes`. With `disturb`, each rounded value goes through it."""
    lines = [("import equinox as eqx\n" if can_raise(program) else "") + _IMPORTS]
    for value, role, data in program.inputs:
        shape = (program.rows, *value.shape) if role == "mapped" else value.shape
        array = f"np.asarray({data.format(shape=shape)}).astype('{value.dtype}')"
        lines.append(f"{value.name.upper()} = {array}")
    arguments = [x for x in program.inputs if x.role != "constant"]
    params = tuple(x.value for x in arguments)
    constants = [x.value.name for x in program.inputs if x.role == "constant"]
    opening = [f"{name} = jnp.asarray({name.upper()})" for name in constants]
    opening += _disturbances([x.value for x in program.inputs], disturb)
    row = _function("row", program.body._replace(params=params), disturb, opening)
    lines += ["", "", *row, "", "", f"args = {_tuple(params).upper()}"]
    lines.append(f"in_axes = {tuple(0 if x.role == 'mapped' else None for x in arguments)}")
    return "\n".join(lines) + "\n"


def engine_call(program, engine):
    """An expression for the mapped function."""
    start = "parallelize(jax.vmap(row, in_axes), " if program.batched else "vmap(row, "
    return f"parajax.{start}in_axes=in_axes, engine={engine!r}, max_devices=2)"


def other_batch(program):
    """Defines `places`, and `other_args` with the rows at those places."""
    return (
        f"places = np.arange({program.other_rows})[::-1] % {program.rows}\n"
        "other_args = [x if axis is None else x[places] for x, axis in zip(args, in_axes)]\n"
    )


def _comparisons(program):
    if can_raise(program):
        yield from [
            "def raises(func):",
            "    try:",
            "        jax.block_until_ready(func(*args))",
            "    except Exception as error:",
            f"        if {ERROR!r} not in str(error):",
            "            raise",
            "        return True",
            "    return False",
            "assert raises(on_engine) == raises(on_xla), 'only one of them raises'",
            "if raises(on_xla):",
            "    raise SystemExit",
        ]
    yield "actual, expected = on_engine(*args), on_xla(*args)"
    for i, value in enumerate(program.body.results):
        if value.kind == LAW:
            yield f"np.testing.assert_array_equal(actual[{i}], True)"
        elif value.is_inexact:
            atol = 1e-5 if value.kind == ROUNDED else 0
            yield f"np.testing.assert_allclose(actual[{i}], expected[{i}], 1e-5, {atol})"
        else:
            yield f"np.testing.assert_array_equal(actual[{i}], expected[{i}])"
    if program.other_rows:
        yield other_batch(program) + "for x, other in zip(actual, on_engine(*other_args)):"
        yield "    np.testing.assert_array_equal(np.asarray(x)[places], other)"


def script(program, engine):
    """A file that stands alone, and fails where the engine does."""
    lines = [
        "import parajax",
        definitions(program),
        "jax.config.update('jax_num_cpu_devices', 2)",
        f"jax.config.update('jax_enable_x64', {program.x64})",
        f"on_engine = {engine_call(program, engine)}",
        "on_xla = jax.jit(jax.vmap(row, in_axes))",
        *_comparisons(program),
    ]
    return "\n".join(lines) + "\n"
