"""The default sizes of a stopping run: its networks, its training and its numbers of paths."""

from typing import Any

import numpy as np

BATCH = 2048
"""The paths in a batch. A path's gain is mostly noise, so small batches learn little."""
BASELINE_PATHS = 200_000
"""The most paths that the Longstaff-Schwartz baseline is fitted to."""
PATH_ENTRIES = 40_000_000
"""The most numbers in the training paths at one date."""
SOLVER = {"method": "rk4", "steps": 1, "rtol": 1e-3, "atol": 1e-4}


def _steps(dates: int) -> int:
    """Return the default steps over all dates.

    They grow only as the square root of `dates`, since each network starts from the next date's weights.
    """
    return int(round(3000 * dates**0.5, -2))


def training(dates: int, recorded: int | None) -> dict[str, Any]:
    """Return the `train.*` defaults for a problem with `dates` dates after the start.

    `recorded` is the number of training paths from a file, or None if they are simulated. A file gets about
    four epochs for each date, since more would overfit.
    """
    steps, batch = _steps(dates), BATCH
    if recorded is not None:
        batch = int(np.clip(recorded // 16, 64, BATCH))
        steps = min(steps, (dates + 2) * max(4 * recorded // batch, 40))
    return {"loss": "cross_entropy", "steps": steps, "batch_size": batch, "lr": 1e-2, "warmup": 0.05}


def with_defaults(config: Any, states: int, dates: int) -> Any:
    """Return the config with the network's sizes and the numbers of paths filled in where they are unset.

    The path counts are for 9 dates and the default steps, and shrink with more dates or fewer steps.
    """
    width = {"mlp": 48, "resnet": 32}.get(config.model.kind, 16)
    depth = 3 if config.model.kind == "mlp" else 2
    model = config.model.with_defaults(width=width, depth=depth, activation="relu", solver=SOLVER)
    problem = config.problem
    if problem.process is not None:
        # A trial of a few steps should not be followed by a long simulation.
        step_ratio = min((config.train.steps or _steps(dates)) / _steps(dates), 1)
        date_ratio = max(dates / 9, 1)
        counts = {
            "train": max(min(2_000_000 / date_ratio**0.5, PATH_ENTRIES / states) * step_ratio, 1000),
            "lower": max(4_096_000 / date_ratio * step_ratio, 1000),
            "outer": max(1024 / date_ratio**1.5 * step_ratio**0.5, 16),
            "inner": max(16_384 / date_ratio**0.5 * step_ratio, 64),
        }
        chosen = {key: round(count) for key, count in counts.items() if getattr(problem.paths, key) is None}
        problem = problem.model_copy(update={"paths": problem.paths.model_copy(update=chosen)})
    return config.model_copy(update={"model": model, "problem": problem})
