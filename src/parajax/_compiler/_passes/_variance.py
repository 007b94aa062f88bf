"""Finding which values differ between rows. The others stay scalars."""

from .._ir._graph import Op, Region, is_straight, is_uneven

# Loop state up to this size can stay uniform while lanes leave the loop at different times.
_MOST_UNIFORM_STATE = 4


def find_varying(region: Region) -> Region:
    """Mark all that depends on a varying value. Marks are only ever added."""
    for op in region.ops:
        if op.name == "while":
            _loop(op)
            continue
        for inner in op.regions:
            # A reducer may be given varying elements even where its arrays are uniform.
            for param in inner.params:
                param.varying = True
            find_varying(inner)
        if op.name == "case":
            for i, value in enumerate(op.outputs):
                results = (inner.results[i] for inner in op.regions)
                value.varying |= op.inputs[0].varying or any(x.varying for x in results)
        elif op.name == "over_rows":
            continue
        elif any(x.varying for x in op.uses) or not all(map(is_straight, op.regions)):
            for value in op.outputs:
                value.varying = True
    return region


def _loop(op: Op) -> None:
    """A counter stays uniform even in an uneven loop: the lanes still in it are all in step."""
    cond, body = op.regions
    changed = True
    while changed:
        find_varying(cond)
        find_varying(body)
        changed = False
        for i, param in enumerate(body.params):
            large = is_uneven(op) and param.size > _MOST_UNIFORM_STATE
            if not param.varying and (op.inputs[i].varying or body.results[i].varying or large):
                param.varying = cond.params[i].varying = changed = True
    for param, value in zip(body.params, op.outputs, strict=True):
        value.varying = param.varying or is_uneven(op)
