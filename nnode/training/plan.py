"""From settings and stages to the list of phases: which optimiser runs where, and for how long."""

import logging
import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from nnode.config.train import OptimizerSpec, Train
from nnode.contract import Stage
from nnode.errors import ConfigError

log = logging.getLogger(__name__)

DEFAULT_STEPS = 1000
DEFAULT_LM_STEPS = 200
SECOND_ORDER_SHARE = 1 / 19
"""In a list, a second-order optimiser gets 1 step in 20, since each of its steps sees every row."""
MAX_LM_WEIGHTS = 12_000
"""With more weights, JᵀJ and its Cholesky factor would take over 2 GB."""


@dataclass(frozen=True)
class Phase:
    """One optimiser on one stage."""

    stage: Stage
    number: int
    """The index of the stage, from 0."""
    optimizer: OptimizerSpec
    """The optimiser's entry in `train.optimizer`, as `Stage.optimizers` returned it."""
    steps: int
    place: int = 0
    """The index of that entry."""


def apportion(total: int, shares: list[float]) -> list[int]:
    """Split `total` into integers in proportion to `shares`. Each is at least 1, whatever the total."""
    spare = max(total - len(shares), 0)
    exact = [max(total * share / sum(shares) - 1, 0) for share in shares]
    edges = [round(spare * edge / (sum(exact) or 1)) for edge in accumulate(exact, initial=0.0)]
    return [1 + high - low for low, high in pairwise(edges)]


def resolve(given: Train, defaults: dict[str, Any], rows: int | None) -> Train:
    """Return the final `train.*` settings, with the length stated in steps and not in epochs.

    If the user gives optimisers but no length, the length is the sum of the steps that their entries fix,
    plus the default length if any entry fixes none. That default is at most `DEFAULT_LM_STEPS` where the
    user chooses `lm` alone in place of another optimiser.

    Args:
        given: The user's settings. Those that were set override the defaults.
        defaults: The task's defaults, by key.
        rows: The training rows in an epoch. None refuses `train.epochs`.
    """
    chosen = {key: getattr(given, key) for key in Train.model_fields if given.given(key)}
    own_length = given.given("steps") or given.given("epochs")
    inherited = {
        key: value for key, value in defaults.items() if not own_length or key not in ("steps", "epochs")
    }
    train = Train.model_validate(inherited | chosen)
    fixed = [entry.steps for entry in train.chain if entry.steps]
    steps = _epoch_steps(train, rows) if train.epochs else train.steps
    if not own_length and given.given("optimizer"):
        steps = steps or DEFAULT_STEPS
        if train.optimizer == "lm" and defaults.get("optimizer") != "lm":
            steps = min(steps, DEFAULT_LM_STEPS)
        steps = sum(fixed) + (steps if len(fixed) < len(train.chain) else 0)
    elif steps is None:
        steps = sum(fixed) + (DEFAULT_STEPS if len(fixed) < len(train.chain) else 0)
    return Train.model_validate(dict(train) | {"steps": steps, "epochs": None})


def _epoch_steps(train: Train, rows: int | None) -> int:
    """Return the number of steps in `train.epochs` passes over `rows` rows."""
    if rows is None:
        raise ConfigError(
            "This task has no rows to pass over. Set train.steps, not train.epochs.", "train.epochs"
        )
    whole = train.batch_size == "all" or train.only_second_order
    return (train.epochs or 1) * (1 if whole else math.ceil(rows / int(train.batch_size)))


def _optimizer_steps(train: Train) -> list[int]:
    """Divide `train.steps` among the entries of `train.optimizer`."""
    total, chain = train.steps or DEFAULT_STEPS, train.chain
    fixed = [entry.steps for entry in chain if entry.steps]
    if len(fixed) == len(chain):
        return apportion(total, [float(steps) for steps in fixed])
    if sum(fixed) >= total:
        message = f"train.optimizer fixes {sum(fixed)} of the {total} steps and leaves none to the rest."
        raise ConfigError(f"{message} Raise train.steps.", "train.optimizer")
    shares = [SECOND_ORDER_SHARE if entry.second_order else 1.0 for entry in chain if not entry.steps]
    rest = iter(apportion(total - sum(fixed), shares))
    return [entry.steps or next(rest) for entry in chain]


def _check_least_squares(stage: Stage) -> None:
    """Raise a `ConfigError` unless `lm` can train this stage."""
    if not stage.least_squares:
        message = "The lm optimiser needs a least-squares loss such as mse. Use adam or lbfgs for this one."
        raise ConfigError(message, "train.optimizer")
    size = sum(parameter.numel() for parameter in stage.parameters())
    if size > MAX_LM_WEIGHTS:
        message = f"The lm optimiser takes at most {MAX_LM_WEIGHTS:,} weights, and this model has {size:,}."
        raise ConfigError(f"{message} Make it smaller, or use adam or lbfgs.", "train.optimizer")


def plan(stages: list[Stage], train: Train) -> list[Phase]:
    """Return the phases in order: stage by stage, and within a stage optimiser by optimiser.

    `train.steps` is divided first among the optimisers. The steps of each are then divided among the stages
    that run it, in proportion to `Stage.share`. A stage may leave out the last optimisers of the list.
    """
    chain = [entry.model_copy(update={"lr": entry.lr or train.lr}) for entry in train.chain]
    chains, phases = [stage.optimizers(chain) for stage in stages], []
    for place, steps in enumerate(_optimizer_steps(train)):
        users = [number for number, own in enumerate(chains) if place < len(own)]
        lengths = apportion(steps, [stages[number].share for number in users])
        for number, length in zip(users, lengths, strict=True):
            if chain[place].name == "lm":
                _check_least_squares(stages[number])
            phases.append(Phase(stages[number], number, chains[number][place], length, place))
    total = sum(phase.steps for phase in phases)
    if train.steps and total > train.steps:
        log.warning(f"Training takes {total} steps, not {train.steps}: every stage needs at least one.")
    return sorted(phases, key=lambda phase: phase.number)
