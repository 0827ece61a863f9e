"""The default sizes of a stopping run: its networks, its training and its numbers of paths."""

from typing import Any

import numpy as np

BATCH = 2048
BASELINE_PATHS = 200_000
PATH_CELLS = 40_000_000
SOLVER = {"method": "rk4", "steps": 1, "rtol": 1e-3, "atol": 1e-4}


def _steps(dates: int) -> int:
    return int(round(3000 * dates**0.5, -2))


def training(dates: int, recorded: int | None) -> dict[str, Any]:
    """The `train.*` defaults. `recorded` counts the paths of a file, which many steps would memorise."""
    steps, batch = _steps(dates), BATCH
    if recorded is not None:
        batch = int(np.clip(recorded // 16, 64, BATCH))
        steps = min(steps, (dates + 2) * max(4 * recorded // batch, 40))
    return {"loss": "cross_entropy", "steps": steps, "batch_size": batch, "lr": 1e-2, "warmup": 0.05}


def sized(config: Any, states: int, dates: int) -> Any:
    """The config with the sizes that the user left open."""
    width = {"mlp": 48, "resnet": 32}.get(config.model.kind, 16)
    depth = 3 if config.model.kind == "mlp" else 2
    model = config.model.with_defaults(width=width, depth=depth, activation="relu", solver=SOLVER)
    problem = config.problem
    if problem.process is not None:
        # A trial of a few steps should not be followed by a long simulation.
        effort = min((config.train.steps or _steps(dates)) / _steps(dates), 1)
        span = max(dates / 9, 1)
        counts = {
            "train": max(min(2_000_000 / span**0.5, PATH_CELLS / states) * effort, 1000),
            "lower": max(4_096_000 / span * effort, 1000),
            "outer": max(1024 / span**1.5 * effort**0.5, 16),
            "inner": max(16_384 / span**0.5 * effort, 64),
        }
        chosen = {key: round(count) for key, count in counts.items() if getattr(problem.paths, key) is None}
        problem = problem.model_copy(update={"paths": problem.paths.model_copy(update=chosen)})
    return config.model_copy(update={"model": model, "problem": problem})
