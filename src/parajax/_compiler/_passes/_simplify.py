"""Copying a graph through the writer, and simplifying its loops and branches on the way."""

from collections.abc import Sequence

from .._cost._instructions import region_cost
from .._ir import _bounds
from .._ir._graph import I32, Op, Region, Value, always_fails
from .._ir._operations import CONTROL, LARGE_SIZE
from .._ir._writer import Writer, as_flag
from ._prune import prune

_MOST_ROUNDS = 4
_MOST_UNROLLED_STEPS = 16
_MOST_UNROLLED_OPERATIONS = 700  # enough for an explicit solver's stages
_NOT_FUSED = "butterflies", "concatenate", "convolution", "pad", "sort"
# Branches that cost less than this are cheaper to compute than to jump over.
_CHEAP_BRANCHES = 24


def simplify(graph: Region) -> Region:
    return _simplified(graph, unrolls=True)


def simplify_rolled(graph: Region) -> Region:
    """The same with all loops left as they are, since any may turn out to be a map."""
    return _simplified(graph, unrolls=False)


def _simplified(graph: Region, *, unrolls: bool) -> Region:
    size = None
    for _ in range(_MOST_ROUNDS):  # a round sees which loop state the last one left unchanged
        writer = Writer([x.type for x in graph.params])
        writer.root.results = _Copier(writer, unrolls).inline(graph, writer.root.params)
        graph = prune(writer.root)
        before, size = size, sum(1 + len(op.outputs) for op in graph.walk())
        if size == before or not any(op.name in CONTROL for op in graph.ops):
            break
    return graph


def _weight(op: Op) -> int:
    """How much an operation counts against unrolling. Steps that need a whole array do not fuse."""
    is_large = any(x.size >= LARGE_SIZE for x in op.outputs)
    if op.name == "mapped" or (is_large and op.name in _NOT_FUSED):
        return _MOST_UNROLLED_OPERATIONS
    return 200 if op.name in ("while", "threefry") else 1


class _Copier:
    def __init__(self, writer: Writer, unrolls: bool) -> None:
        self._writer, self._unrolls = writer, unrolls
        self._new: dict[Value, Value] = {}

    def _look_up(self, values: Sequence[Value]) -> list[Value]:
        facts = self._writer.facts
        return [facts.get(new := self._new[x], new) for x in values]

    def inline(self, region: Region, arguments: Sequence[Value]) -> list[Value]:
        self._new.update(zip(region.params, arguments, strict=True))
        for op in region.ops:
            inputs = self._look_up(op.inputs)
            if op.name == "while":
                outputs = self._loop(op, inputs)
            elif op.name == "case":
                outputs = self._case(op, inputs[0])
            else:
                regions = list(map(self._copy, op.regions))
                outputs = self._writer.add(
                    op.name, inputs, op.types, op.attributes, regions, op.shapes
                )
            self._new.update(zip(op.outputs, outputs, strict=True))
        return self._look_up(region.results)

    def _copy(self, region: Region) -> Region:
        with self._writer.region([x.type for x in region.params]) as copy:
            copy.results = self.inline(region, copy.params)
        return copy

    def _case(self, op: Op, index: Value) -> list[Value]:
        if index.bounds is not None and index.bounds[0] == index.bounds[1]:
            taken = index.bounds[0] if 0 <= index.bounds[0] < len(op.regions) else -1
            return self.inline(op.regions[taken], [])
        plain = not any(
            x.name in CONTROL or x.can_fail for region in op.regions for x in region.ops
        )
        small = all(x.size <= _CHEAP_BRANCHES for x in op.outputs)
        if not (plain and small and sum(map(region_cost, op.regions)) < _CHEAP_BRANCHES):
            return self._branch(index, list(map(self._copy, op.regions)))
        writer, results = self._writer, self.inline(op.regions[-1], [])
        for number, region in enumerate(op.regions[:-1]):
            chosen = writer.compare("EQ", index, writer.constant(number, index.dtype))
            pairs = zip(self.inline(region, []), results, strict=True)
            results = [writer.apply("select", chosen, x, y) for x, y in pairs]
        return results

    def _branch(self, index: Value, regions: list[Region]) -> list[Value]:
        """Add a `case` for the results on which the branches differ."""
        columns = list(zip(*(region.results for region in regions), strict=True))
        results = [column[0] for column in columns]
        differing = [i for i, column in enumerate(columns) if len(set(column)) > 1]
        for region in regions:
            region.results = [region.results[i] for i in differing]
        if differing or any(op.can_fail for region in regions for op in region.ops):
            types = [results[i].type for i in differing]
            index = as_flag(index) or index if len(regions) == 2 else index
            outputs = self._writer.add("case", [index], types, {}, regions)
            returning = [region for region in regions if not always_fails(region)]
            for place, (i, output) in enumerate(zip(differing, outputs, strict=True)):
                output.bounds = _bounds.union(
                    [region.results[place].bounds for region in returning]
                )
                results[i] = output
        return results

    def _loop(self, op: Op, state: list[Value]) -> list[Value]:
        cond, body = op.regions
        size = sum(map(_weight, body.walk()))
        most = min(_MOST_UNROLLED_STEPS, _MOST_UNROLLED_OPERATIONS // max(size, 1))
        if not self._unrolls:
            most = min(most, 1)
        elif self._steps(op, state, 1)[0]:
            state = self._align_counter(op, state)
        steps, ends = self._steps(
            op, state, most if (_bounds.counted_steps(op) or 0) <= most else 0
        )
        if ends:
            for _ in range(steps):
                state = self.inline(body, state)
            return state

        moving = [
            i
            for i, result in enumerate(body.results)
            if result not in (body.params[i], op.inputs[i]) and result.size
        ]
        writer, types = self._writer, [state[i].type for i in moving]

        def replaced(values: list[Value]) -> list[Value]:
            places = dict(zip(moving, values, strict=True))
            return [places.get(i, x) for i, x in enumerate(state)]

        with writer.region(types, movable=True) as new_cond:
            new_cond.results = self.inline(cond, replaced(new_cond.params))
        with writer.region(types, movable=True) as new_body:
            # `vmap` makes a body test the condition again, to keep the state of finished rows.
            if not any(x.name in CONTROL for x in cond.ops):
                self._assume(self.inline(cond, replaced(new_body.params))[0])
            results = self.inline(body, replaced(new_body.params))
            new_body.results = [results[i] for i in moving]
        inputs = [state[i] for i in moving]
        return replaced(writer.add("while", inputs, types, {}, [new_cond, new_body]))

    def _steps(self, op: Op, state: Sequence[Value], most: int) -> tuple[int, bool]:
        known = {x: self._new[x].bounds for x in op.captures}
        return _bounds.steps(op, [x.bounds for x in state], known, most)

    def _assume(self, flag: Value) -> None:
        left, facts = [flag], self._writer.facts
        while left:
            if (flag := left.pop()).bounds == (0, 1) and flag not in facts:
                facts[flag] = self._writer.constant(True)
                left += both.inputs if (both := flag.made_by("and")) else []

    def _align_counter(self, op: Op, state: list[Value]) -> list[Value]:
        """If some rows start counting one lower, give those a step first, so that all agree.

        diffrax's loop over the stages of a step is of this kind.
        """
        writer = self._writer
        for place, counter in enumerate(state):
            low, high = counter.bounds or (0, 0)
            if counter.shape or high - low != 1 or _bounds.counter_step(op, place) != 1:
                continue
            first, second = (writer.constant(x, counter.dtype) for x in (low, high))
            behind = writer.apply("convert", writer.compare("EQ", counter, first), dtype=I32)
            with writer.region([]) as skip:
                skip.results = [*state[:place], second, *state[place + 1 :]]
            with writer.region([]) as step:
                step.results = self.inline(
                    op.regions[1], [*state[:place], first, *state[place + 1 :]]
                )
            return self._branch(behind, [skip, step])
        return state
