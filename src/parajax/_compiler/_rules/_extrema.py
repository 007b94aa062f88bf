"""Recognising `argmax` and `argmin`, whose elements may be taken in any order."""

from .._ir._graph import Op, Value

_OPERATIONS = 9
# JAX's reducer. Its parameters are a value and its index, and then another such pair.
_FIRST_WINS = "or({}(0, 2), NE(0, 0))"
_RESULTS = "select({0}, 0, 2)", "select(or({0}, and(EQ(0, 2), LT(1, 3))), 1, 3)"


def is_arg_extremum(op: Op) -> bool:
    if op.name != "reduce" or len(op.outputs) != 2 or len(op.regions[0].ops) != _OPERATIONS:
        return False
    (region,), iota = op.regions, op.inputs[1].made_by("iota")
    if iota is None or iota.shape != op.shapes[1] or iota.types[0].dtype.itemsize < 4:
        return False
    texts: dict[Value, str] = {x: str(i) for i, x in enumerate(region.params)}
    for inner in region.ops:
        plain = inner.name == "compare" and not inner["total_order"]
        arguments = ", ".join(texts.get(x, "?") for x in inner.inputs)
        texts[inner.outputs[0]] = f"{inner['direction'] if plain else inner.name}({arguments})"
    known = ([x.format(_FIRST_WINS.format(way)) for x in _RESULTS] for way in ("GT", "LT"))
    is_known = [texts.get(x, "?") for x in region.results] in known
    return is_known and tuple(op["dimensions"]) == (iota["iota_dimension"],)
