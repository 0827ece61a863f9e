"""Runs a C function on several threads at once.

The threads are torch's own OpenMP team, which is still spinning from the last torch op. A second pool would
have to wake up, and would then compete with it for the cores.
"""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

_team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _team:
    _team.argtypes, _team.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
_importer = os.getpid()


def available() -> int:
    """A forked child has lost the team, and would wait for it for ever."""
    return torch.get_num_threads() if os.getpid() == _importer else 1


def run_on(threads: int, function: Any, address: int) -> None:
    if threads == 1:
        function(address)
    elif _team:
        _team(function, address, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            pool.map(function, [address] * threads)
