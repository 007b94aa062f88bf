"""From what the function returns for a chunk to what the caller gets for the batch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._base._leaves import is_key
from .._core._job import Port, accumulator_dtype, along_rows, weigh
from ._options import REDUCTIONS
from ._trace import Output, without_axis


def key_port(shape: tuple[int, ...], dtype: Any, per_row: bool) -> tuple[Port, Any]:
    """The port for the raw data of PRNG keys, and the generator that they belong to."""
    generators = []

    def unwrap(key: Any) -> Any:
        generators.append(jax.random.key_impl(key))
        return jax.random.key_data(key)

    data = jax.eval_shape(unwrap, jax.ShapeDtypeStruct(shape, dtype))
    return Port(data.shape, data.dtype, False, per_row), generators[0]


class Outlet(NamedTuple):
    """How one output leaves the core, which knows only plain arrays with their rows first."""

    name: str
    wanted: Any  # its entry in `out_axes`
    row_axis: int  # in what the function returns
    row: Port  # one row's value
    generator: Any  # if it holds PRNG keys

    @classmethod
    def of(cls, output: Output, aval: Any, row_axis: int) -> "Outlet":
        shape = without_axis(aval.shape, row_axis)
        if not is_key(aval.dtype):
            row, generator = Port(shape, aval.dtype, aval.weak_type, True), None
        elif output.wanted in REDUCTIONS:
            raise ValueError(
                f"`{output.name}` holds PRNG keys, which have no {output.wanted}. Give it an "
                "integer in out_axes."
            )
        else:
            row, generator = key_port(shape, aval.dtype, True)
        axis = output.wanted if output.wanted in REDUCTIONS else output.wanted % len(aval.shape)
        return cls(output.name, axis, row_axis, row, generator)

    @property
    def is_reduced(self) -> bool:
        return self.wanted in REDUCTIONS

    @property
    def dtype(self) -> Any:
        """The dtype of the finished output, which for reductions is `jnp.sum`'s or `jnp.mean`'s."""
        if not self.is_reduced or self.row.is_inexact:
            return self.row.dtype
        return jax.eval_shape(getattr(jnp, self.wanted), self.row.type(1)).dtype

    @property
    def port(self) -> Port:
        if self.is_reduced:
            return Port(self.row.shape, accumulator_dtype(self.dtype), False, False)
        return self.row

    def rows_first(self, value: Any) -> Any:
        if self.generator is not None:
            value = jax.random.key_data(value)
        return jnp.moveaxis(value, self.row_axis, 0) if self.row_axis else value

    def from_chunk(self, rows: Any, weight: Any) -> Any:
        if not self.is_reduced:
            return rows
        total = _differentiable_total if self.row.is_inexact else _total
        return total(rows.astype(self.port.dtype), weight)

    def finish(self, value: Any, rows: int) -> Any:
        if self.is_reduced:
            return (value / rows if self.wanted == "mean" else value).astype(self.dtype)
        value = jnp.moveaxis(value, 0, self.wanted) if self.wanted else value
        if self.generator is not None:
            value = jax.random.wrap_key_data(value, impl=self.generator)
        return value


def _total(rows: Any, weight: Any) -> Any:
    # Multiplying by zero would turn an infinite last row into NaN.
    return jnp.where(along_rows(weight, rows) == 1, rows, 0).sum(0, dtype=rows.dtype)


_differentiable_total = jax.custom_jvp(_total)


@_differentiable_total.defjvp
def _total_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    return _differentiable_total(*primals), weigh(tangents[0], primals[1]).sum(0)
