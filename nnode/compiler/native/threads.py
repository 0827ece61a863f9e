"""Runs compiled code on several threads without the GIL, and lets Ctrl-C stop it.

The threads are torch's own OpenMP team, which is still spinning from the last torch op. A second pool would
have to wake up, and would then compete with that team for the cores. Where torch's OpenMP library has no GNU
interface, threads are started for each call.
"""

import ctypes
import multiprocessing
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from nnode.compiler.internals import linked_function
from nnode.compiler.native.library import address_of
from nnode.compiler.native.struct import Ints, Struct, call, cast, fetch_add, struct

INTERRUPTED, OUT_OF_MEMORY = 1, 2
"""Why a team's work was cancelled."""

WORK_FOR_A_THREAD = 30_000
"""The vector operations for which one more thread pays."""
_POLL_WORK = 3_000_000
"""Vector operations between two looks for a signal, which take some tens of milliseconds."""
_SPINS_BEFORE_SLEEP = 200_000
_SLEEP_MICROSECONDS = 100
_FORKED_WITHOUT_EXEC = 0x40
"""Linux's process flag PF_FORKNOEXEC."""


@cache
def is_forked() -> bool:
    """Whether this process is a fork of another.

    A fork inherits the parent's record of its OpenMP team but not the threads, so its first parallel region
    waits for ever. The fork may have happened before this module was imported.
    """
    with suppress(OSError):
        flags = Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]
        return bool(int(flags) & _FORKED_WITHOUT_EXEC)
    started_by_fork = multiprocessing.parent_process() and multiprocessing.get_start_method() == "fork"
    return os.getpid() != _IMPORTER or bool(started_by_fork)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=is_forked.cache_clear)


def available() -> int:
    """How many threads compiled code may use."""
    return 1 if is_forked() else torch.get_num_threads()


@struct
class Team(Struct):
    """The threads of one parallel call, which take numbered tasks until none is left."""

    size: int
    tasks: int
    next_thread: int
    next_task: int
    finished_tasks: int
    finished_threads: int
    cancelled: int
    """0, `INTERRUPTED` or `OUT_OF_MEMORY`."""
    work_since_poll: int
    python_state: int
    caller: int
    # The addresses of C functions. Those of OpenMP and `sleep` are 0 where they do not exist.
    parallel: int
    sleep: int
    release_gil: int
    acquire_gil: int
    check_signals: int
    thread_id: int
    start_thread: int
    allocate: int
    free: int

    def run(self, worker: int, argument: Any) -> None:
        """Call `worker(argument)` on each thread. The caller holds the GIL before and after."""
        self.next_thread = self.next_task = self.finished_tasks = self.finished_threads = self.cancelled = 0
        self.caller = call(self.thread_id)
        self.python_state = call(self.release_gil)
        if self.size > 1 and self.parallel:
            call(self.parallel, worker, argument, self.size, 0)
        else:
            started = 1
            for _ in range(self.size - 1):
                started += call(self.start_thread, worker, argument) != -1
            call(worker, argument)
            while fetch_add(cast(self, Ints) + _FINISHED_THREADS, 0) < started:
                pass
        call(self.acquire_gil, self.python_state)

    def join(self) -> int:
        """Give the calling thread its number."""
        return fetch_add(cast(self, Ints) + _NEXT_THREAD, 1)

    def is_caller(self) -> bool:
        """Whether this is the thread that came from Python, which alone may handle signals."""
        return call(self.thread_id) == self.caller

    def take_task(self) -> int:
        """The next task's number. There is none left if it is `tasks` or more."""
        return fetch_add(cast(self, Ints) + _NEXT_TASK, 1)

    def finish_task(self) -> None:
        fetch_add(cast(self, Ints) + _FINISHED_TASKS, 1)

    def poll(self, work: int) -> None:
        """On the caller's thread, count work done, and now and then run Python's signal handlers.

        If one raises, the exception stays set, and ctypes raises it when the entry returns.
        """
        self.work_since_poll += work
        if self.work_since_poll > _POLL_WORK and not self.cancelled:
            self.work_since_poll = 0
            call(self.acquire_gil, self.python_state)
            if call(self.check_signals) & 1:  # a C int that is 0 or -1
                self.cancelled = INTERRUPTED
            self.python_state = call(self.release_gil)

    def leave(self) -> None:
        """A worker's last act.

        The caller's thread keeps polling until the others have finished their tasks.
        """
        spins, polls = 0, self.is_caller()
        while polls and fetch_add(cast(self, Ints) + _FINISHED_TASKS, 0) < self.tasks:
            spins += 1
            if spins > _SPINS_BEFORE_SLEEP:
                if self.sleep:
                    call(self.sleep, _SLEEP_MICROSECONDS)
                self.poll(_POLL_WORK // 100)
        fetch_add(cast(self, Ints) + _FINISHED_THREADS, 1)


_NEXT_THREAD, _NEXT_TASK, _FINISHED_TASKS, _FINISHED_THREADS = (
    getattr(Team, name).offset // 8
    for name in ("next_thread", "next_task", "finished_tasks", "finished_threads")
)
_IMPORTER = os.getpid()


@cache
def host_functions() -> dict[str, int]:
    """The fields of a `Team` that hold C functions."""
    names = {
        "release_gil": "PyEval_SaveThread",
        "acquire_gil": "PyEval_RestoreThread",
        "check_signals": "PyErr_CheckSignals",
        "thread_id": "PyThread_get_thread_ident",
        "start_thread": "PyThread_start_new_thread",
        "allocate": "PyMem_RawMalloc",
        "free": "PyMem_RawFree",
    }
    functions = {field: address_of(getattr(ctypes.pythonapi, name)) for field, name in names.items()}
    sleep = 0 if sys.platform == "win32" else address_of(ctypes.CDLL(None).usleep)
    return functions | {"parallel": linked_function("GOMP_parallel"), "sleep": sleep}
