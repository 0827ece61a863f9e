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
    """Return the factor on the learning rate at `step`, counted from 0, of `steps`.

    It rises linearly over the part `warmup` of the steps, and then follows the `schedule` of that name.
    """
    rising = int(warmup * steps)
    if step < rising:
        return (step + 1) / rising
    return SCHEDULES[schedule]((step - rising) / (steps - rising))
