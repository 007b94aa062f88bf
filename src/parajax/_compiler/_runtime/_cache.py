"""What has been found out about a program, for the next function that lowers to the same one.

It is kept as bytes: in memory, and in the folder of JAX's compilation cache if there is one.
"""

import hashlib
import itertools
import json
import threading
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.extend.backend
import jaxlib.version

from ..._base import _version
from ..._base._cache import RecentCache
from .._ir import _dump
from .._llvm import _machine_code, _target
from . import _disk

T = TypeVar("T")

_MOST_BYTES = 32 << 20  # in memory; a solver takes about 1 MB
_MOST_ANSWERS = 64  # of one program, each of which is for some number of rows


def _digest_of_source() -> str:
    """A digest of the compiler's files, which in a checkout change while the version stays."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


_SOURCE = _digest_of_source()  # now, since the files may be edited while this process runs


recent: RecentCache[bytes] = RecentCache(_MOST_BYTES)
jax.extend.backend.register_backend_cache(recent, "parajax's machine code")


class Memo:
    """What is kept of the program with this `text`. `settings` are all else that its code needs."""

    def __init__(self, text: str, *settings: object) -> None:
        build = _version.VERSION, _SOURCE, jax.__version__, jaxlib.version.__version__
        digest = hashlib.sha256(repr((*build, _target.version(), *settings)).encode())
        digest.update(text.encode())
        self._key, self._lock = digest.hexdigest()[:48], threading.Lock()
        found = self.load("answers")
        self._answers: dict[str, Any] = json.loads(found[0]) if found else {}

    def answer(self, question: tuple[object, ...], find: Callable[[], T]) -> T:
        """What `find` gives, which must be fit for JSON."""
        if (name := repr(question)) in self._answers:
            known: T = self._answers[name]
            return known
        answer = find()
        with self._lock:
            if len(self._answers) < _MOST_ANSWERS:
                self._answers[name] = answer
                self.save("answers", [json.dumps(self._answers).encode()])
        return answer

    def load(self, name: str) -> list[bytes] | None:
        key = f"{self._key}-{name}"
        if _dump.is_on():  # the user wants to see the stages
            return None
        if (content := recent.get(key)) is None:
            if (content := _disk.load(key)) is None:
                return None
            recent.put(key, content, len(content))
        sizes, _, rest = zlib.decompress(content).partition(b"\n")
        ends = json.loads(sizes)
        return [rest[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    def save(self, name: str, parts: Sequence[bytes]) -> None:
        ends = json.dumps(list(itertools.accumulate(map(len, parts))))
        content = zlib.compress(b"".join([ends.encode(), b"\n", *parts]), 1)
        recent.put(key := f"{self._key}-{name}", content, len(content))
        _disk.save(key, content)


def support_library(source: str) -> _machine_code.Library:
    """Code that kernels call. It has no hot loop, and no address that only this process knows."""
    memo = Memo(source, processor := _target.host())
    if not (code := memo.load("support")):
        memo.save("support", code := [_machine_code.unoptimized_code(source, processor)])
    return _machine_code.Library(source, processor, *code)
