"""The environment variables with which `torchrun` tells each process its rank and how to reach the others."""

import os

from nnode.errors import ConfigError

_ADVICE = "Start nnode with torchrun, or unset WORLD_SIZE to train in one process."


def is_main_process() -> bool:
    """Return whether this process writes and prints. Under `torchrun`, only rank 0 does."""
    return os.environ.get("RANK", "0") == "0" or (os.environ.get("WORLD_SIZE") or "1") == "1"


def _integer_variable(name: str, default: int, allowed: range) -> int:
    """Return the environment variable `name` as a whole number, or `default` if it is unset or empty."""
    text = os.environ.get(name) or str(default)
    if not (text.isdecimal() and int(text) in allowed):
        raise ConfigError(
            f"The environment variable {name} must be a whole number from {allowed[0]} to {allowed[-1]}, "
            f"not {text!r}. {_ADVICE}"
        )
    return int(text)


def world_size() -> int:
    """Return the number of processes on all machines, by default 1."""
    return _integer_variable("WORLD_SIZE", 1, range(1, 2**20))


def local_rank() -> int:
    """Return this process's index among those on its machine, by default 0."""
    return _integer_variable("LOCAL_RANK", 0, range(world_size())) if world_size() > 1 else 0


def check_complete() -> None:
    """Raise a `ConfigError` unless the environment says all that a process needs to find the others."""
    count = world_size()
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise ConfigError(f"WORLD_SIZE is {count}, but the environment lacks {', '.join(missing)}. {_ADVICE}")
    _integer_variable("RANK", 0, range(count))
    _integer_variable("MASTER_PORT", 0, range(2**16))
