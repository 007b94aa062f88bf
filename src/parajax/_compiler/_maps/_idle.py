"""Showing that a loop which goes on while any row does leaves the finished rows as they are."""

from collections.abc import Collection, Hashable

from .._ir._graph import Op, Region, Value, is_straight, show

_KEEP_ROWS = "broadcast_in_dim", "reshape", "transpose"


def leaves_idle_rows_alone(loop: Op, with_rows: set[Value], from_rows: Collection[Value]) -> bool:
    """Whether a row whose flag says that it is done keeps its state, and so stays done.

    The loop's condition is made of one reduction of such flags. `from_rows` has the values that
    depend on the rows, but have no axis for them.
    """
    cond, body = loop.regions
    fold = cond.results[0].op
    while fold is not None and fold.name != "reduce":
        fold = next((x.op for x in fold.inputs if x in from_rows), None)
    if fold is None or fold not in cond.ops:
        return False
    flags, idle = fold.inputs[0], fold.inputs[1].bounds == (1, 1)
    if (negation := flags.made_by("not")) is not None:
        flags, idle = negation.inputs[0], not idle
    shared = {x for x in cond.params if x not in with_rows}
    for op in cond.ops:
        shared.update(() if shared.isdisjoint(op.uses) else op.outputs)
    if flags in shared:  # such as a counter, which goes on, and could wake the row again
        return False

    numbers = _numbered(cond, body)
    known: dict[Hashable, bool] = {numbers.get(flags, flags): idle}  # in an idle row
    same: dict[Value, Value] = {}  # what a value then equals
    for op in body.ops:
        if len(op.outputs) != 1:
            continue
        given = [known.get(numbers.get(x, x)) for x in op.inputs]
        if op.name == "select" and given[0] is not None:
            chosen = op.inputs[1 if given[0] else 2]
            same[op.outputs[0]] = same.get(chosen, chosen)
        elif (value := _flag(op, given)) is not None:
            known[numbers[op.outputs[0]]] = value

    def is_kept(old: Value, new: Value) -> bool:
        flag = known.get(numbers[old])
        return same.get(new, new) is old or (
            flag is not None and flag == known.get(numbers.get(new))
        )

    pairs = zip(body.params, body.results, strict=True)
    return all(is_kept(old, new) for old, new in pairs if old in with_rows)


def _flag(op: Op, given: list[bool | None]) -> bool | None:
    """What all of an output's elements are, if those of some inputs are known."""
    if op.name in _KEEP_ROWS:
        return given[0]
    if op.name == "not" and given[0] is not None:
        return not given[0]
    decisive = op.name == "or"
    return decisive if op.name in ("and", "or") and decisive in given else None


def _numbered(*regions: Region) -> dict[Value, Hashable]:
    """A number for each value, which is equal for those that the regions compute alike."""
    numbers: dict[Value, Hashable] = {}
    table: dict[Hashable, int] = {}
    for region in regions:
        numbers.update((x, ("state", place)) for place, x in enumerate(region.params))
        for op in region.ops:
            is_plain = (
                op.name != "constant" and not op.captures and all(map(is_straight, op.regions))
            )
            inner = map(show, op.regions)
            key: Hashable = op
            if is_plain:
                inputs = (numbers.get(x, x) for x in op.inputs)
                key = op.name, *inputs, *op.shapes, *op.types, *op.attributes.items(), *inner
            for place, value in enumerate(op.outputs):
                numbers[value] = table.setdefault((key, place), len(table))
    return numbers
