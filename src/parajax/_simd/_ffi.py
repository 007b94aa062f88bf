"""Calling a kernel from within an XLA program."""

import functools
import inspect
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._base._arrays import Array
from ._kernel import FFI_VERSION, Kernel

# The newest minor version of the FFI whose header was read.
NEWEST_KNOWN = 6

Types = tuple[jax.ShapeDtypeStruct, ...]


@functools.cache
def version() -> tuple[int, int] | None:
    """The version of jaxlib's FFI, if it has our major version."""
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    text = header.read_text(encoding="utf-8") if header.exists() else ""
    found = [int(x) for x in re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text)]
    return (found[0], found[1]) if len(found) == 2 and found[0] == FFI_VERSION[0] else None


def call(
    kernel: Kernel,
    operands: Sequence[Array],
    limits: Sequence[Array],
    types: Sequence[jax.ShapeDtypeStruct],
) -> tuple[list[Array], Array]:
    """The outputs, and a flag that is set if they are void and XLA has to compute them.

    `limits` are the first row, the stride, the stripe, the end and the first row's number.
    """
    control = jnp.stack([jnp.asarray(x, jnp.int32) for x in limits])
    *outputs, failed = _primitive.bind(*operands, control, kernel=kernel, types=tuple(types))
    return outputs, failed


def _decline(*_: Array, kernel: Kernel, types: Types) -> list[Array]:
    return [*(jnp.zeros(t.shape, t.dtype) for t in types), jnp.array(True)]


class _Primitive(Primitive):
    multiple_results = True

    def bind(self, *operands: Array, **params: Any) -> Any:
        # `checkify` adds its checks by running through the jaxpr, and offers no public hook.
        frame = inspect.currentframe()
        while frame is not None and not frame.f_code.co_name.startswith("checkify_jaxpr"):
            frame = frame.f_back
        bind: Any = super().bind
        return bind(*operands, **params) if frame is None else _decline(**params)


_primitive: Any = _Primitive("parajax_simd")


def _run(*operands: Array, kernel: Kernel, types: Types) -> list[Array]:
    *inputs, control = operands
    extras = [
        jax.ShapeDtypeStruct(*x)
        for x in (((max(kernel.scratch_bytes, 1),), np.uint8), ((), np.int32))
    ]
    # The outputs start as zeros, since the kernel writes no padding.
    aliases = {len(inputs) + 2 + i: i for i in range(len(types))}
    target = jax.ffi.ffi_call(kernel.target, [*types, *extras], input_output_aliases=aliases)
    *outputs, _, status = target(
        *inputs, kernel.table, control, *_decline(kernel=kernel, types=types)[:-1]
    )
    # With a constant flag, XLA drops its own version of the function before compiling it.
    return [*outputs, status != 0 if kernel.can_fail else jnp.array(False)]


def _lower(context: Any, *operands: Any, **params: Any) -> Any:
    module = context.module_context
    portable = module.lowering_parameters.for_export or tuple(module.platforms) != ("cpu",)
    return mlir.lower_fun(_decline if portable else _run)(context, *operands, **params)


def _batch(operands: Sequence[Array], dims: Sequence[int | None], **params: Any) -> Any:
    moved = {i: jnp.moveaxis(operands[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}

    def one(own: dict[int, Array]) -> Any:
        return _primitive.bind(*(own.get(i, x) for i, x in enumerate(operands)), **params)

    *outputs, failed = jax.lax.map(one, moved)
    return [*outputs, failed.any()], [*[0] * len(outputs), None]


def _jvp(primals: Sequence[Array], _: object, **params: Any) -> tuple[list[Array], list[Array]]:
    """Derivatives are jobs of their own. One that still gets here differentiates XLA's version."""
    outputs = _decline(**params)
    return outputs, [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in outputs]


def _abstract_eval(*_: object, kernel: Kernel, types: Types) -> list[jax.core.ShapedArray]:
    return [
        *(jax.core.ShapedArray(t.shape, t.dtype) for t in types),
        jax.core.ShapedArray((), np.bool_),
    ]


_primitive.def_impl(_run)
_primitive.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_primitive, _lower)
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _jvp
