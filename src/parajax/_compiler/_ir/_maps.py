"""The operation `map`, which runs its region once for each row, on several threads.

Its inputs are the number of rows, and then an array for each parameter of the region. That has the
shape `(outer, rows, inner)`, or any other of that size. What all rows share, the region captures.
An output is `mapped` if it has each row's result, and is their sum if not. With `lanes` other than
one, a row lies in each, and the region's values say which of them vary. A map whose `length` is
known also says how many instructions its `work` is.

While passes run on a whole program, each of its maps is an operation `mapped`, which has the row's
`program` as an attribute, and takes what the rows share as inputs too.
"""

from collections.abc import Sequence

from ._graph import Op, Region, Type, Value

# As the length of a first axis: the number of rows, which is known only when the kernel is called.
# No operation but a map takes or makes such an array.
ANY_ROWS = -1


def map_op(
    count: Value,
    inputs: Sequence[Value],
    body: Region,
    mapped: Sequence[bool],
    lanes: tuple[int, int],
    length: int = ANY_ROWS,
) -> Op:
    """A map of `body` over `count` rows. `length` is that of the mapped arrays' first axis."""
    types = [
        Type((length, *x.shape), x.dtype) if is_mapped else x.type
        for x, is_mapped in zip(body.results, mapped, strict=True)
    ]
    shapes = [(), *((length, *x.shape) for x in body.params)]
    outer = (1,) * (len(inputs) + len(mapped))
    attributes = {"mapped": tuple(mapped), "lanes": lanes, "length": length, "outer": outer}
    return Op("map", [count, *inputs], types, attributes, [body], shapes)


def refilled(body: Region) -> Op | None:
    """The loop of a map's region in which finished lanes take new rows."""
    return next((op for op in body.ops if op.attributes.get("refilled")), None)
