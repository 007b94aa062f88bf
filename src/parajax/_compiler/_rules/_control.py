"""Loops and branches. Lanes that have left a loop, or skip a branch, run on with no effect."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from .._codegen import _tensors
from .._codegen._emitter import Emitter
from .._codegen._index import Position
from .._codegen._memory import Buffer
from .._codegen._tensors import Lazy, Stored, Tensor
from .._cost._instructions import branch_chance, steps_of, waiting_factor
from .._ir._bounds import counted_steps
from .._ir._graph import BOOL, Op, Value, always_fails, is_uneven
from .._ir._scans import stacking
from .._llvm._builder import Variable
from .._llvm._values import Expr

_MOST_VARIABLES = 16  # elements of one array
_MOST_STATE_VARIABLES = 64  # of all of a loop's state


def _most_variables(emitter: Emitter) -> int:
    return min(_MOST_VARIABLES, _tensors.most_scalars(emitter.builder))


class Carried:
    """A loop-carried variable, or a branch's result: variables if it is small, or else a buffer."""

    def __init__(
        self, emitter: Emitter, like: Value, stored: Stored | None = None, *, small: bool = False
    ) -> None:
        self._emitter, self._like = emitter, like
        self.stored = None if small else stored or emitter.stored(like)
        count = like.size if small else 0
        self._variables = [
            Variable(emitter.builder, like.dtype, like.varying) for _ in range(count)
        ]

    @classmethod
    def of(cls, emitter: Emitter, like: Value) -> "Carried":
        return cls(emitter, like, small=like.size <= _most_variables(emitter))

    def get(self) -> Tensor:
        if self.stored is None:
            return self._emitter.registers(self._like, [x.get() for x in self._variables])
        self.stored.buffer.touch()
        return self.stored

    def holds(self, array: Tensor) -> bool:
        return isinstance(array, Stored) and bool(self.stored and self.stored.reads == array.reads)

    def set(self, array: Tensor, mask: Expr | None = None) -> None:
        mask = mask if self._like.varying else None
        if self.stored is None:
            for variable, value in zip(self._variables, array.elements(), strict=True):
                variable.set(value, mask)
        elif not self.holds(array):
            self.stored.fill(array, mask)


def assign(
    emitter: Emitter,
    homes: Sequence[Carried],
    arrays: Sequence[Tensor],
    masks: Sequence[Expr | None],
) -> None:
    """Set all cells at once: no array sees another's new content."""
    targets = {home.stored.buffer for home in homes if home.stored is not None}
    ready = []
    for home, array in zip(homes, arrays, strict=True):
        if home.stored is None and isinstance(array, Lazy | Stored):
            array = emitter.reusable(array)
            array = emitter.registers(array, array.elements())
        elif not home.holds(array) and not targets.isdisjoint(array.reads):
            (array,) = emitter.computed([array])
        ready.append(array)
    for home, array, mask in zip(homes, ready, masks, strict=True):
        home.set(array, mask)


def fail(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    """A row has an error. The call ends, and XLA computes it again to raise that error."""
    builder = emitter.builder
    with builder.when(builder.any(builder.active), rarely=True):
        builder.leave_function(1)

    def zeros(value: Value) -> Tensor:
        zero = builder.constant(0, value.dtype)
        return Lazy(builder, value.shape, value.dtype, value.varying, lambda _: zero, [], 0)

    return list(map(zeros, op.outputs))


def case(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    builder, index = emitter.builder, inputs[0].at(())
    homes, lent = [], {}
    for output in op.outputs:
        common = output.replaces if output.size > _most_variables(emitter) else None
        if common is None or common in lent or common.varying != output.varying:
            homes.append(Carried.of(emitter, output))
        else:
            lent[common] = emitter.take_over(common, output.varying, captured=True)
            homes.append(Carried(emitter, output, lent[common]))
    before = {value: emitter.arrays[value] for value in lent}
    last = len(op.regions) - 1
    flags = [~index] if index.dtype.kind == "b" else [index.eq(i) for i in range(last)]
    flags.append(~functools.reduce(operator.or_, flags, builder.constant(False, BOOL)))
    first, chance = True, 1 if index.varying else branch_chance(op)
    for region, flag in zip(op.regions, flags, strict=True):
        lanes = flag & builder.active if flag.varying else flag
        with builder.when(builder.any(lanes), rarely=always_fails(region), chance=chance):
            builder.active = lanes if flag.varying else builder.active
            results = emitter.run(region, [], lent)
            if not always_fails(region):
                masks = [
                    emitter.guard(home.stored)
                    if home.stored in lent.values() and home.stored is not None
                    else (flag if flag.varying and not first else None)
                    for home in homes
                ]
                assign(emitter, homes, results, masks)
                first = False
    emitter.arrays.update(before)
    return [home.get() for home in homes]


class _DoubleBuffered(Carried):
    """State that each step writes anew. Two buffers take turns."""

    def __init__(self, emitter: Emitter, like: Value) -> None:
        super().__init__(emitter, like)
        assert self.stored is not None
        self._buffers = self.stored.buffer, emitter.stored(like).buffer
        self._pointers = [Variable.of(emitter.builder, x.pointer) for x in self._buffers]

    def _side(self, side: int) -> Stored:
        builder, like = self._emitter.builder, self._like
        buffer = Buffer(builder, self._pointers[side].get(), like.size, like.dtype, like.varying)
        return Stored(builder, like.shape, buffer)

    def get(self) -> Stored:
        self.stored = self._side(0)
        return self.stored

    def set(self, array: Tensor, mask: Expr | None = None) -> None:
        self._side(0).fill(array, mask)

    def next(self) -> Stored:
        return self._side(1)

    def swap(self) -> None:
        for variable, pointer in zip(
            self._pointers, [x.get() for x in self._pointers[::-1]], strict=True
        ):
            variable.set(pointer)

    def finish(self) -> Stored:
        """The current side, which inherits the memory of both."""
        stored = self.get()
        for buffer in self._buffers:
            stored.buffer.extents += buffer.extents
            buffer.extents = []
        self._emitter.adopt(stored.buffer)
        return stored


class Loop:
    """A `while` loop's state, and the code that advances it."""

    def __init__(self, emitter: Emitter, op: Op, used: Sequence[bool], *, take_over: bool) -> None:
        """`used` says which results anything reads. Only those need to outlast a lane's exit."""
        self._emitter, self._op, self._used = emitter, op, used
        self._homes: list[Carried] = []
        params = op.regions[1].params
        total, small, stacked = 0, set(), stacking(op)
        for param in sorted(params, key=lambda x: x.size):
            total += param.size
            if param.size <= 4 or (
                param.size <= _most_variables(emitter) and total <= _MOST_STATE_VARIABLES
            ):
                small.add(param)
        for place, param in enumerate(params):
            if param in small:
                self._homes.append(Carried(emitter, param, small=True))
            elif op.outputs[place].replaces is not None:
                is_needed = take_over and place not in stacked  # or else nothing reads its start
                own = emitter.take_over(op.inputs[place], param.varying) if is_needed else None
                self._homes.append(Carried(emitter, param, own))
            else:
                self._homes.append(_DoubleBuffered(emitter, param))
        # State that is uniform inside the loop varies after it, as lanes leave at different times.
        self._exits = {
            place: Carried(emitter, output, small=True)
            for place, (param, output) in enumerate(zip(params, op.outputs, strict=True))
            if used[place] and output.varying and not param.varying
        }

    def start(self, inputs: Sequence[Tensor | None], mask: Expr | None = None) -> None:
        for place, (home, array) in enumerate(zip(self._homes, inputs, strict=True)):
            if array is not None:
                home.set(self._emitter.reusable(array) if home.stored is None else array, mask)
                if place in self._exits:
                    self._exits[place].set(array)

    def has_taken_over(self, place: int) -> bool:
        return type(self._homes[place]) is Carried and self._homes[place].stored is not None

    def run(self, running: Variable | None, goes_on: Callable[[Expr], Expr]) -> None:
        """Advance while `goes_on` says so. In an uneven loop, `running` holds its lanes."""
        emitter, builder = self._emitter, self._emitter.builder
        cond, body = self._op.regions
        outer, steps = builder.active, counted_steps(self._op)
        expected = steps_of(self._op) * waiting_factor(self._op, builder.lanes.total)
        with builder.loop(math.inf if steps is None else steps, expected, "sequence") as go_on_if:
            state = [home.get() for home in self._homes]
            builder.active = outer if running is None else running.get()
            flag = emitter.run(cond, state)[0].at(())
            if running is not None:
                flag = builder.active = builder.spread(flag & builder.active)
                running.set(flag)
            go_on_if(goes_on(flag))
            lent = {}
            for param, home, array in zip(body.params, self._homes, state, strict=True):
                if isinstance(array, Stored) and not isinstance(home, _DoubleBuffered):
                    lent[param] = array
            # What is computed in memory anyway goes straight to the buffer for the next step.
            targets = [
                home.next()
                if isinstance(home, _DoubleBuffered) and not x.varying and running is None
                else None
                for home, x in zip(self._homes, body.params, strict=True)
            ]
            before, pairs = emitter.destinations, zip(body.results, targets, strict=True)
            emitter.destinations = {x: target for x, target in pairs if target is not None}
            results, emitter.destinations = emitter.run(body, state, lent), before
            done = [
                isinstance(array, Stored) and target is not None and array.buffer is target.buffer
                for array, target in zip(results, targets, strict=True)
            ]
            self._advance(state, results, done, None if running is None else flag)

    def _advance(
        self, state: list[Tensor], results: list[Tensor], done: list[bool], running: Expr | None
    ) -> None:
        emitter = self._emitter
        masks = [running if used else None for used in self._used]
        turns: dict[tuple[int, ...], list[tuple[Stored, Tensor]]] = {}
        plain = []
        for home, old, new, mask, is_done in zip(
            self._homes, state, results, masks, done, strict=True
        ):
            if is_done:
                continue
            if isinstance(home, _DoubleBuffered):
                kept = new if mask is None else _chosen(mask, new, old)
                turns.setdefault(new.shape, []).append((home.next(), kept))
            else:
                plain.append(
                    (home, new, mask if home.stored is None else emitter.guard(home.stored))
                )
        for pairs in turns.values():
            _tensors.store_together([x for x, _ in pairs], [x for _, x in pairs], None)
        plain += [(home, results[place], running) for place, home in self._exits.items()]
        assign(emitter, [x[0] for x in plain], [x[1] for x in plain], [x[2] for x in plain])
        for home in self._homes:
            if isinstance(home, _DoubleBuffered):
                home.swap()

    def results(self, *, final: bool = True) -> list[Tensor]:
        homes = [self._exits.get(place, home) for place, home in enumerate(self._homes)]
        return [x.finish() if final and isinstance(x, _DoubleBuffered) else x.get() for x in homes]


def _chosen(mask: Expr, new: Tensor, old: Tensor) -> Tensor:
    def element(position: Position) -> Expr:
        return mask.select(new.at(position), old.at(position))

    return Lazy(new.builder, new.shape, new.dtype, True, element, [new, old], 1)


def while_(emitter: Emitter, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    builder = emitter.builder
    loop = Loop(emitter, op, list(map(emitter.is_used, op.outputs)), take_over=True)
    loop.start(
        [None if loop.has_taken_over(i) else emitter.arrays[x] for i, x in enumerate(op.inputs)]
    )
    loop.run(Variable.of(builder, builder.active, True) if is_uneven(op) else None, builder.any)
    return loop.results()
