"""Moving what depends on no row out of a map, so that it runs once and not on each thread."""

from collections.abc import Iterator

from .._ir._graph import Op, Region


def hoist_shared(region: Region) -> Region:
    return region.with_ops(new for op in region.ops for new in _hoisted(op.within(hoist_shared)))


def _hoisted(op: Op) -> Iterator[Op]:
    if op.name != "map":
        yield op
        return
    (body,) = op.regions
    from_rows, rest = set(body.params), []
    for inner in body.ops:
        if from_rows.isdisjoint(inner.uses):
            yield inner
        else:
            rest.append(inner)
            from_rows.update(inner.outputs)
    yield op.but(regions=[body.with_ops(rest)])
