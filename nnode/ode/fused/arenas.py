"""Scratch memory that outlives a solve. Fresh pages cost more than a small solve does."""

import numpy as np

_MOST_IDLE_BYTES = 288 * 2**20
_MOST_IDLE = 32
_idle: list[tuple[int, int, np.ndarray]] = []


def take(size: int) -> tuple[int, int, np.ndarray]:
    """At least so many bytes: their count, their address and their owner."""
    unsuited = []
    try:
        while not size <= (arena := _idle.pop())[0] <= 4 * size + 2**20:
            unsuited.append(arena)
    except IndexError:
        memory = np.empty(size, np.uint8)
        arena = size, memory.ctypes.data, memory
    _idle.extend(reversed(unsuited))
    return arena


def give_back(arena: tuple[int, int, np.ndarray]) -> None:
    # Only single list operations are used, since any thread, or the collector, may get here at any moment.
    _idle.append(arena)
    while len(_idle) > _MOST_IDLE or sum(idle[0] for idle in _idle[:]) > _MOST_IDLE_BYTES:
        del _idle[:1]
