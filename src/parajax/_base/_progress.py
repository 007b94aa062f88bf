"""An optional tqdm progress bar."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator

from . import _processes


def check_progress(progress: object) -> None:
    if progress is not None and not isinstance(progress, bool):
        raise TypeError(f"progress must be True, False or None, but got {progress!r}.")
    if progress and not _has_tqdm():
        raise ImportError(
            "progress=True needs tqdm, which is in the extra `progress`. Run `pip install tqdm`, "
            "or pass progress=False."
        )


def _has_tqdm() -> bool:
    return importlib.util.find_spec("tqdm") is not None


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@contextlib.contextmanager
def progress_bar(
    progress: bool | None, name: str, unit: str, total: int, initial: int = 0
) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances the bar. With None, it shows only if someone can see it."""
    shown = _is_watched() and _has_tqdm() if progress is None else progress
    if not shown or not _processes.is_first():
        yield lambda count: None
        return
    from tqdm.auto import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # tqdm's monitor is a thread that would outlive the bar

    # Blocks finish in bursts, so the mean rate says more than the latest.
    with Bar(desc=name, unit=unit, total=total, initial=initial, miniters=1, smoothing=0) as bar:
        yield bar.update
