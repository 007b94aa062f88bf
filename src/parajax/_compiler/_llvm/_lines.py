"""Lines of LLVM IR, the names that they define and use, and the scopes that hold them."""

import collections
import itertools
from collections.abc import Hashable, Iterator, Mapping
from typing import Literal, NamedTuple, TypeAlias

SHARED = -1  # in place of a register's number: the line needs none, and any may need it


class Lanes(NamedTuple):
    """How the rows, or the elements, that are computed together lie in registers."""

    width: int  # of one register
    interleave: int  # several independent registers hide the latency of each other's instructions

    @property
    def total(self) -> int:
        return self.width * self.interleave


ONE_ROW = Lanes(1, 1)


class Name:
    """A value that a function defines. It is no string, so that no line can use it unnoticed."""

    __slots__ = ("address", "function", "text", "type")

    def __init__(self, text: str, type_: str, function: "Function") -> None:
        self.text, self.type, self.function = text, type_, function
        self.address: Line | None = None  # its definition, if that only adds bytes to a pointer


Atom: TypeAlias = Name | str  # an operand: a name, or the text of a constant


class Line(NamedTuple):
    """One instruction or a few. In `template`, `{0}`, `{1}`... are the operands.

    `{r}` is the name that it defines, and `{r}.x` one that no other line sees.
    """

    template: str
    operands: tuple[Atom, ...] = ()
    defines: Name | None = None
    register: int | None = None  # a line without one stays in its place, and no other passes it

    @property
    def uses(self) -> Iterator[Name]:
        return (x for x in self.operands if isinstance(x, Name))

    def text(self, renamed: Mapping[Name, str]) -> str:
        own = self.defines
        texts = [x if isinstance(x, str) else renamed.get(x) or x.text for x in self.operands]
        return self.template.format(*texts, r=own and (renamed.get(own) or own.text))


class Function:
    """An LLVM function that is being written.

    Each counts its own names from zero, so two with the same lines have the same text. Its names
    differ from those of the functions around it, which it may capture.
    """

    def __init__(self, outer: "Function | None" = None) -> None:
        self._prefix: str = "v" if outer is None else outer._prefix + "v"
        self._numbers = itertools.count()
        self.may_fork = outer is None  # whether it knows its thread, and may have others help
        self.allocations: list[Line] = []  # and whatever else comes before its body

    def label(self) -> str:
        return f"{self._prefix}{next(self._numbers)}"

    def name(self, type_: str) -> Name:
        return Name("%" + self.label(), type_, self)


class Access(NamedTuple):
    """A load or a store of so many `bytes`, in a buffer of `size` bytes."""

    buffer: Hashable
    size: int
    bytes: int


# What a scope is: a loop over an array; a loop whose steps wait for each other; code that runs for
# each block of a map's rows, or for each group of rows that fills the lanes; work that threads
# share; or none of these.
Role: TypeAlias = Literal["array", "sequence", "block", "group", "spread", "plain"]


class Scope:
    """The body of a function, a loop or a branch. Its values end when it is closed."""

    def __init__(
        self, parent: "Scope | None", function: Function, lanes: Lanes, *, conditional: bool
    ) -> None:
        self.parent, self.function, self.is_open = parent, function, True
        self.lanes = lanes  # in which its rows lie
        self.depth: int = 0 if parent is None else parent.depth + 1
        # How far out an instruction may move: out of loops, but not out of a branch.
        self.floor: Scope = self if conditional or parent is None else parent.floor
        self.lines: list[Line] = []
        self.repeated: float = 0  # what its loops add to its `work`, less what came before a poll
        self.carried: dict[Name, str] = {}  # outer vector variables that it assigns: types by place
        # The rest is for counting what the code does.
        self.role: Role = "plain"
        self.times: float = 1  # that it is expected to run, for each run of its parent
        self.inner: list[Scope] = []  # with the functions that it calls
        self.span = range(0)  # of its lines among its parent's
        self.accesses: list[Access] = []
        self.unseen: dict[str, float] = collections.defaultdict(float)  # work that no line shows

    def own_lines(self) -> Iterator[Line]:
        """Those that belong to no inner scope."""
        start = 0
        for span in (x.span for x in self.inner if x.span):
            yield from self.lines[start : span.start]
            start = span.stop
        yield from self.lines[start:]

    @property
    def work(self) -> float:
        """The most lines that have run in it since it began, or last polled."""
        return len(self.lines) + self.repeated
