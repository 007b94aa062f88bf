"""The executor for kernels, on native threads: from Python, or as one step of a traced program."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .. import _compiler
from .._base import _compat
from .._base._arrays import Array, DType, HostArray, Shape, ceil_div, deinterleave
from . import _sums
from ._chunks import Chunks
from ._devices import AXIS
from ._job import ArgumentSpec
from ._once import Once
from ._plan import Schedule


@dataclasses.dataclass(frozen=True, eq=False)
class KernelExecutor:
    """A schedule's kernel, for arrays with room for `rows` rows.

    It is a primitive's parameter. JAX's caches would hold on to one that is not callable, and for
    good to one that leads back to its job.
    """

    inputs: tuple[ArgumentSpec, ...]
    outputs: tuple[ArgumentSpec, ...]
    schedule: Schedule
    rows: int

    @property
    def _kernel(self) -> _compiler.Kernel:
        assert self.schedule.kernel is not None
        return self.schedule.kernel

    @property
    def _types(self) -> list[tuple[Shape, DType]]:
        return [(spec.full_shape(self.rows), spec.dtype) for spec in self.outputs]

    def run(self, operands: Sequence[Array]) -> list[HostArray] | None:
        """Compute now. None means that a row has an error."""
        # On a CPU, these are views.
        arrays = [np.asarray(x, spec.dtype) for spec, x in zip(self.inputs, operands, strict=True)]
        return self._kernel.run(arrays, self._types, self.rows, self.schedule.threads)

    def write(self, operands: Sequence[Array], turns: Chunks | None = None) -> list[Array]:
        """Add the call to the active trace. A last flag says that XLA has to compute instead.

        A device that takes `turns` with others at all rows first gathers its own.
        """
        if turns is None:
            return list(_primitive.bind(np.int32(self.rows), *operands, executor=self))
        local = jnp.arange(self.rows, dtype=jnp.int32)
        index = turns.first + local // turns.size * turns.stride + local % turns.size
        is_real, pairs = index < turns.end, zip(self.inputs, operands, strict=True)
        own = [jnp.take(x, index, 0, mode="clip") if spec.mapped else x for spec, x in pairs]
        *outputs, failed = _primitive.bind(is_real.sum(dtype=jnp.int32), *own, executor=self)
        pairs = zip(self.outputs, outputs, strict=True)
        return [*(_sums.real_rows(y, is_real) if spec.mapped else y for spec, y in pairs), failed]

    def __call__(self, count: Array, *inputs: Array) -> list[Array]:
        """What a written call lowers to on one device."""
        kernel, threads = self._kernel, self.schedule.threads
        outputs, failed = _compiler.call(kernel, inputs, self._types, count, threads)
        # With a constant flag, XLA drops its own version of the function before compiling it.
        return [*outputs, failed if kernel.can_fail else jnp.array(False)]

    def lowered(self, devices: int, count: Array, *inputs: Array) -> list[Array]:
        """The call in a program on so many devices, which must not each compute all rows."""
        if devices > 1 and self.schedule.is_program:  # whose arrays XLA may then keep sharded
            return self.declined()
        if devices > 1 and self.schedule.avoids_collectives:
            return _on_each_device(devices, self._once(), inputs)
        if devices > 1 and (self.schedule.threads > 1 or self._kernel.calls_back):
            return _on_each_device(devices, self._divided(devices), inputs)
        return self(count, *inputs)

    def declined(self) -> list[Array]:
        return [*(jnp.zeros(*type_) for type_ in self._types), jnp.array(True)]

    def _divided(self, devices: int) -> Callable[..., list[Array]]:
        """A function by which each device computes a share on one thread, and all gather them."""
        rows, used, size = self.rows, min(devices, self.schedule.threads), self._kernel.lanes
        room = ceil_div(rows, used * size) * size
        share = KernelExecutor(self.inputs, self.outputs, self.schedule._replace(threads=1), room)

        def on_device(*inputs: Array) -> list[Array]:
            first = jnp.where(lax.axis_index(AXIS) < used, lax.axis_index(AXIS) * size, rows)
            *outputs, failed = share.write(
                inputs, Chunks(size, first, used * size, rows, room, True)
            )
            joined = [
                deinterleave(lax.all_gather(y, AXIS)[:used], rows, size)
                if spec.mapped
                else lax.psum(y, AXIS)
                for spec, y in zip(self.outputs, outputs, strict=True)
            ]
            return [*joined, lax.pmax(failed, AXIS) if self._kernel.can_fail else failed]

        return on_device

    def _once(self) -> Callable[..., list[Array]]:
        """A function by which the first device computes, at the price of a call to Python."""
        once, kernel = Once(self.run), self._kernel

        def compute(_: object, outputs: Sequence[Array], *inputs: Array) -> None:
            *targets, failed = map(np.asarray, outputs)
            failed[...] = (results := once(list(map(np.asarray, inputs)))) is None
            for target, y in zip(targets, results or (), strict=False):
                target[...] = y

        def on_device(*inputs: Array) -> list[Array]:
            types = [jax.ShapeDtypeStruct(*x) for x in (*self._types, ((), bool))]
            call = buffer_callback(compute, types, has_side_effect=kernel.calls_back)
            *outputs, failed = call(*inputs)
            return [*outputs, failed if kernel.can_fail else jnp.array(False)]

        return on_device


def _on_each_device(
    count: int, func: Callable[..., list[Array]], inputs: Sequence[Array]
) -> list[Array]:
    mesh = jax.sharding.AbstractMesh((count,), (AXIS,), axis_types=(jax.sharding.AxisType.Auto,))
    with jax.sharding.use_abstract_mesh(mesh):
        return list(
            jax.shard_map(func, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)(*inputs)
        )


class _Primitive(Primitive):
    multiple_results = True

    def bind(self, *operands: Array, **params: Any) -> Any:
        bind: Any = super().bind
        is_checked = _compat.is_checkifying()
        return params["executor"].declined() if is_checked else bind(*operands, **params)


_primitive: Any = _Primitive("parajax_engine")


class _IsChecked(Primitive):
    def bind(self, *operands: Array, **params: Any) -> Any:
        bind: Any = super().bind
        return jnp.array(True) if _compat.is_checkifying() else bind()


_is_checked: Any = _IsChecked("parajax_is_checked")
_is_checked.def_impl(lambda: jnp.array(False))
_is_checked.def_abstract_eval(lambda: jax.core.ShapedArray((), np.bool_))
mlir.register_lowering(
    _is_checked, mlir.lower_fun(lambda: jnp.array(False), multiple_results=False)
)


def is_checked() -> Array:
    """A traced flag that is set only once `checkify` has gone through the program."""
    return _is_checked.bind()


# While a row is lowered for parajax's compiler, a map within it declines, and so is compiled too.
for_a_kernel: Any = jax.make_user_context(False)


def _cpu_devices(module: Any) -> int:
    """The devices of a program that is being lowered, or 0 if it cannot have a kernel."""
    is_for_xla = not module.lowering_parameters.for_export and not for_a_kernel.value
    if not is_for_xla or tuple(module.platforms) != ("cpu",):
        return 0
    return getattr(module.axis_context, "num_devices", 1)  # within a `shard_map`, it has none


def is_for_one_cpu(module: Any) -> bool:
    return _cpu_devices(module) == 1 and hasattr(module.axis_context, "num_devices")


def _lower(context: Any, *operands: Any, executor: KernelExecutor) -> Any:
    if not (devices := _cpu_devices(context.module_context)):
        return mlir.lower_fun(lambda *_: executor.declined())(context, *operands)
    return mlir.lower_fun(lambda *xs: executor.lowered(devices, *xs))(context, *operands)


def _batch(operands: Sequence[Array], dims: Sequence[int | None], **params: Any) -> Any:
    moved = {i: jnp.moveaxis(operands[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}

    def one(own: dict[int, Array]) -> Any:
        return _primitive.bind(*(own.get(i, x) for i, x in enumerate(operands)), **params)

    *outputs, failed = lax.map(one, moved)
    return [*outputs, failed.any()], [*[0] * len(outputs), None]


def _jvp(*_: object, executor: KernelExecutor) -> tuple[list[Array], list[Array]]:
    """Decline a derivative that is no job of its own, so that XLA's version is differentiated."""
    outputs = executor.declined()
    return outputs, [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in outputs]


def _abstract_eval(*_: object, executor: KernelExecutor) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(*x) for x in (*executor._types, ((), np.bool_))]


_primitive.def_impl(lambda *operands, executor: executor(*operands))
_primitive.def_abstract_eval(_abstract_eval)
mlir.register_lowering(_primitive, _lower)
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _jvp
