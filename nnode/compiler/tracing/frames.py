"""Tells a listener of each Python frame that starts on its thread, through `sys.monitoring`.

Switching events on or off makes the interpreter instrument every function anew on its next call, which takes
longer than a small solve. So they stay on between uses, until the program has done enough to pay for that.
"""

import atexit
import os
import sys
import sysconfig
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import CodeType, FrameType
from typing import Any

_TRUSTED_PACKAGES = {"torch", "nnode", "numpy", "sympy", "mpmath"}
"""What their code changes is a cache of their own, or an object that the calling frame names."""
_STANDARD_LIBRARY = sysconfig.get_path("stdlib"), "<frozen"
_EVENTS = sys.monitoring.events.PY_START, sys.monitoring.events.PY_RESUME
_FREE_TOOLS = (4, 3, 5)
"""The ids that are not reserved for debuggers, coverage tools and profilers."""
_MAX_IDLE_FRAMES = 20_000
"""After so many frames that nobody listened to, which take a few milliseconds, events are switched off."""

type Listener = Callable[[FrameType], None]

_listeners: dict[int, list[Listener]] = {}
"""By thread, for those that have any."""
_switching = threading.Lock()
_idle_frames = 0

if hasattr(os, "register_at_fork"):
    # A child that was forked while another thread held the lock would wait for it for ever.
    os.register_at_fork(
        before=_switching.acquire, after_in_parent=_switching.release, after_in_child=_switching.release
    )


def is_trusted(module: str, file: str) -> bool:
    """Whether a module is a library whose frames need no watching."""
    package = module.partition(".")[0]
    is_standard = package in sys.stdlib_module_names and file.startswith(_STANDARD_LIBRARY)
    return package in _TRUSTED_PACKAGES or (is_standard and package != "random")


def _on_start(code: CodeType, offset: int) -> Any:
    global _idle_frames
    frame = sys._getframe(1)
    if code.co_name != "<module>" and is_trusted(str(frame.f_globals.get("__name__")), code.co_filename):
        return sys.monitoring.DISABLE
    if listeners := _listeners.get(threading.get_ident()):
        for listener in listeners:
            listener(frame)
        return None
    _idle_frames += 1
    if _idle_frames > _MAX_IDLE_FRAMES and _switching.acquire(blocking=False):
        if not _listeners:
            sys.monitoring.set_events(_tool(), 0)
        _switching.release()
    return None


@cache
def _tool() -> int:
    for tool in _FREE_TOOLS:
        with suppress(ValueError):
            sys.monitoring.use_tool_id(tool, "nnode")
            for event in _EVENTS:
                sys.monitoring.register_callback(tool, event, _on_start)
            atexit.register(sys.monitoring.set_events, tool, 0)  # before this module is torn down
            return tool
    raise RuntimeError("Other tools hold all the ids of sys.monitoring, and nnode needs one.")


def add_listener(listener: Listener) -> None:
    """From now on, call it for this thread's frames, other than those of trusted libraries."""
    global _idle_frames
    with _switching:
        _listeners.setdefault(threading.get_ident(), []).append(listener)
        _idle_frames = 0
        sys.monitoring.set_events(_tool(), sum(_EVENTS))


def remove_listener() -> None:
    """Remove the one that this thread added last."""
    thread = threading.get_ident()
    _listeners[thread].pop()
    if not _listeners[thread]:
        del _listeners[thread]
