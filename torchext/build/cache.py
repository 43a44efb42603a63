"""Keeps the build cache: one builder at a time in each folder, and no growth without end."""

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

_DAY = 24 * 3600
_DAYS_TO_KEEP_BINARIES = 30
_DAYS_TO_KEEP_OBJECTS = 7


@contextlib.contextmanager
def locked(folder: Path, before_waiting: Callable[[], None] | None = None) -> Iterator[None]:
    """An OS lock, which ends with its process however that ends.

    If it is taken, waits after calling `before_waiting`, or raises OSError if there is none.
    """
    with open(folder / "lock", "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if before_waiting is None:
                raise
            before_waiting()
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            # Closing is not enough if another thread has forked meanwhile.
            fcntl.flock(file, fcntl.LOCK_UN)


def claim(path: Path) -> bool:
    """Whether `path` exists. If so, updates its mtime, which spares it from pruning."""
    try:
        age = time.time() - path.stat().st_mtime
    except OSError:
        return False
    if age > _DAY:
        with contextlib.suppress(OSError):  # A read-only cache is still a cache.
            os.utime(path)
    return True


def remove_abandoned_work(folder: Path) -> None:
    """Removes what killed builds left. The caller must hold the folder's lock."""
    for work in folder.glob("work-*"):
        shutil.rmtree(work, ignore_errors=True)


def prune(root: Path) -> None:
    """Removes what has long been unused, for every torch. Busy or foreign folders stay."""
    for lock in root.glob("torch-*/lock"):
        folder = lock.parent
        with contextlib.suppress(OSError), locked(folder):
            remove_abandoned_work(folder)
            _remove_unused(folder.glob("_C-*.so"), _DAYS_TO_KEEP_BINARIES)
            _remove_unused(folder.glob("kernels/*.*"), _DAYS_TO_KEEP_BINARIES)
            _remove_unused(folder.glob("objects-*/*"), _DAYS_TO_KEEP_OBJECTS)
            # A precompiled header takes about 450 MB.
            headers = sorted(folder.glob("objects-*/*.gch"), key=os.path.getmtime)
            for header in headers[:-1]:
                header.unlink()


def _remove_unused(paths: Iterable[Path], days: int) -> None:
    oldest = time.time() - days * _DAY
    for path in list(paths):
        if path.stat().st_mtime < oldest:
            path.unlink()
