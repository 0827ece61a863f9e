"""Learning-rate schedules, as a factor on the peak rate."""

import math
from collections.abc import Callable

SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "exponential": lambda progress: 0.01**progress,
    "inverse": lambda progress: 1 / (1 + 99 * progress),
}


def factor(schedule: str, warmup: float, step: int, steps: int) -> float:
    """The factor at `step`, counted from 0, of `steps`."""
    rising = int(warmup * steps)
    if step < rising:
        return (step + 1) / rising
    return SCHEDULES[schedule]((step - rising) / (steps - rising))
