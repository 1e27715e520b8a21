"""Fits the engine into a Python process: its packages, its forks and its end."""

import atexit
import os
import sys
import weakref
from pathlib import Path
from typing import Protocol

from . import _native

# How long a fork, and the end of the process, wait for the engine's threads to come to rest.
_FORK_SECONDS = 0.5
_EXIT_SECONDS = 10.0


class _Closable(Protocol):
    def close(self) -> None: ...


connections: weakref.WeakSet[_Closable] = weakref.WeakSet()


def _end() -> None:
    # A thread that is in a GPU driver's compiler would crash as the process ends.
    for connection in list(connections):
        connection.close()
    _native.wait_until_idle(_EXIT_SECONDS)


def prepare() -> None:
    """Run once, on import."""
    folders = (Path(root, "nvidia").absolute() for root in sys.path)
    _native.set_wheel_folders([folder for folder in folders if os.path.isdir(folder)])
    os.register_at_fork(
        before=lambda: _native.wait_until_idle(_FORK_SECONDS),
        after_in_child=_native.note_fork,
    )
    atexit.register(_end)
