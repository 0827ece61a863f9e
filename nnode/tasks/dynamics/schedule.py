"""The stages of a fit by multiple shooting, as plain data.

The fit makes several attempts, each from its own initial weights. An attempt starts on short windows, whose
loss has few local minima, and lengthens them stage by stage. The best attempt is then fitted to every row.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

HORIZON_GROWTH = 3
"""The factor between the horizons of successive stages."""
PENALTY, SHARP_PENALTY = 1.0, 0.1
"""The default `model.penalty`, and that of an attempt that `is_sharp` or has no network. Steep fields need
large weights, and a polynomial alone has few with which to overfit."""
WARM_UP_PENALTY = 0.03
"""The part of its penalty with which an attempt begins. A new network has not lowered the error yet, so
the whole penalty would shrink its weights to zero, where it has no gradient."""


class Role(Enum):
    """What becomes of a stage's result."""

    INTERMEDIATE = auto()
    """The attempt's next stage goes on from it."""
    CANDIDATE = auto()
    """It ends an attempt, and is kept if it is the best so far."""
    HELD_INPUTS = auto()
    """A candidate that refits the best one with the inputs held between rows, and not interpolated."""
    FINAL = auto()
    """It refits the best candidate to every row, and is the model."""


@dataclass(frozen=True)
class StagePlan:
    """One stage of the fit.

    Attributes:
        role: What becomes of its result.
        horizon: The observed points in its longest window. The stage may stop short of that.
        attempt: Counts from 0, and decides how the weights are initialised.
        penalty: The weight of the priors on a network. A refit takes that of the best candidate.
        share: Its part of `train.steps`, relative to the other stages.
        tolerance: It has converged once a few steps lower the loss by less than this part.
        initialises: Whether it starts an attempt.
        without_network: Whether the attempt that it starts fits a black box's polynomial alone.
        warms_up: Whether the prior on network weights has only the part `WARM_UP_PENALTY` of its weight.
    """

    role: Role
    horizon: int
    attempt: int = 0
    penalty: float = 0.0
    share: float = 1
    tolerance: float = 1e-2
    initialises: bool = False
    without_network: bool = False
    warms_up: bool = False

    @property
    def refits_best(self) -> bool:
        """Whether it starts from the best candidate."""
        return self.role in (Role.HELD_INPUTS, Role.FINAL)

    @property
    def name(self) -> str:
        """The name that the progress bar shows."""
        names = {Role.FINAL: "final fit", Role.HELD_INPUTS: "held inputs"}
        return names.get(self.role, f"attempt {self.attempt + 1}, horizon {self.horizon}")


def is_sharp(attempt: int) -> bool:
    """Return whether this attempt, counted from 0, is meant to fit a strongly nonlinear vector field.

    Such an attempt initialises its network as a spline basis, and has a weaker default penalty. They are the
    attempts 2, 5, 8 and so on, so none runs if attempts 0 and 1 agree well enough to skip the rest.
    """
    return attempt % 3 == 2


def growing_horizons(first: int, last: int) -> list[int]:
    """Return horizons from `first` to `last`, each about `HORIZON_GROWTH` times the one before."""
    if first >= last:
        return [last]
    count = max(round(np.log(last / first) / np.log(HORIZON_GROWTH)), 1)
    return sorted(set(np.geomspace(first, last, count + 1).round().astype(int).tolist()))


def schedule(
    horizons: list[int],
    final_horizon: int,
    *,
    restarts: int,
    penalty: float | None,
    flexible: bool,
    penalised: bool,
    fully_observed: bool,
    tries_held_inputs: bool,
    start_is_known: bool = False,
    tries_polynomial_alone: bool = False,
) -> list[StagePlan]:
    """Return the stages in order.

    Args:
        horizons: The rising horizons of one attempt.
        final_horizon: The horizon of the final stage.
        restarts: The attempts after the first.
        penalty: `model.penalty`, or None for the defaults.
        flexible: Whether the model can overfit. Fitting it to many digits would gain nothing.
        penalised: Whether it has weights that the penalty applies to.
        fully_observed: Whether every state is an output.
        tries_held_inputs: Whether to compare held inputs with interpolated ones.
        start_is_known: Whether formulas give every state at a record's first row.
        tries_polynomial_alone: Whether the first attempt leaves a black box's network out. A network is
            then kept only if it fits better.
    """
    candidate = StagePlan(Role.CANDIDATE, horizons[-1], share=2, tolerance=1e-3 if flexible else 1e-4)
    # From a good guess, plain equations are best fitted to whole records: short windows may lead them away.
    plans = [replace(candidate, initialises=True)] if len(horizons) > 1 and not flexible else []
    for attempt in range(restarts + 1):
        without_network = tries_polynomial_alone and attempt == 0
        default = SHARP_PENALTY if is_sharp(attempt) or without_network else PENALTY
        weight = default if penalty is None else penalty
        stages = [StagePlan(Role.INTERMEDIATE, horizon, attempt, weight) for horizon in horizons[:-1]]
        if attempt and start_is_known and len(horizons) <= 2 and not (fully_observed or flexible):
            # In records this short, windows only trade a known start for hidden states that must be guessed.
            stages = [replace(stage, horizon=horizons[-1]) for stage in stages]
        stages.append(replace(candidate, attempt=attempt, penalty=weight))
        if penalised:
            warm_up = StagePlan(Role.INTERMEDIATE, horizons[0], attempt, weight, share=0.75, warms_up=True)
            if fully_observed:
                # With no hidden state a few rows show the field, and their loss has fewer local minima still.
                stages.insert(
                    0, replace(warm_up, horizon=min(max(horizons[0] // 4, 4), horizons[0]), share=2)
                )
            else:
                stages[:1] = warm_up, replace(stages[0], share=2)
        plans += [replace(stages[0], initialises=True, without_network=without_network), *stages[1:]]
    if tries_held_inputs:
        plans.append(replace(candidate, role=Role.HELD_INPUTS))
    share, tolerance = (3, 1e-3) if flexible else (10, 1e-7)
    return [*plans, StagePlan(Role.FINAL, final_horizon, share=share, tolerance=tolerance)]
