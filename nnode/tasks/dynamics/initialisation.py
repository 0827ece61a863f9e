"""The weights and the states from which each attempt of a fit by multiple shooting starts."""

import numpy as np
import torch
from torch import Tensor

from nnode.tasks.dynamics.multistart import FINAL_POINTS, ShootingFit
from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.residuals import FAILED, ErrorModel
from nnode.tasks.dynamics.schedule import StagePlan, is_sharp
from nnode.tasks.dynamics.shooting import Shooting
from nnode.tasks.dynamics.state import Attempt
from nnode.tasks.dynamics.systems.base import shared
from nnode.tasks.dynamics.systems.equations import EquationSystem
from nnode.tasks.dynamics.systems.statespace import Neural, StartsLinear
from nnode.tasks.dynamics.windows import Windows

RANDOM_GUESSES, MAX_SPREAD = 16, 2.0
"""How many guesses a restart draws, and their largest standard deviation on the scale of `Bounded.raw`."""
MAX_INTERVALS, MAX_EVALUATIONS = 2000, 40
"""Bounds on the work of gradient matching, which need only come close."""
GUESS_PRIOR = 1e-2
"""In gradient matching, this keeps a parameter at the user's guess if the derivatives say nothing of it."""


def initialise_attempt(fit: ShootingFit, plan: StagePlan) -> None:
    """Start a new attempt: set the system's weights, and the first estimate of the state at each row.

    A black box starts as a copy of the linear baseline. Equations start from the user's guess in attempt 0,
    from gradient matching in attempt 1 if every state is observed, and otherwise from a random guess.
    Attempts count from 0 here. The estimates cover the validation rows too, which the final stage may fit.
    """
    system, records, train = fit.system, fit.final_records, fit.train
    row_states = system.centre.repeat(len(train.table.lines), 1)
    row_states[records.rows] = system.observed_states(records)
    fit.state.attempt = Attempt(row_states=row_states)
    if isinstance(system, StartsLinear):
        system.initialise_from(fit.linear)
        if isinstance(system, Neural) and is_sharp(plan.attempt):
            system.initialise_as_splines()
        elif isinstance(system, Neural) and plan.without_network:
            system.remove_network()
        # Simulating the baseline gives the hidden states their first values. It is linear, so one
        # Gauss-Newton step fits its nodes, the initial states of its windows.
        windows = Windows.cover(train, plan.horizon, FINAL_POINTS, fit.linear.centre)
        baseline = Shooting(fit.linear, windows, ErrorModel.standardised(system.scales), fit.node_prior)
        fit.keep_states(train, baseline, baseline.fit_nodes(baseline.observed_nodes(), iterations=1))
    elif isinstance(system, EquationSystem):
        system.initialise_networks()
        system.unknowns.raw.zero_()  # This stands for the user's guess.
        if system.unknowns.raw.numel() and plan.attempt:
            if plan.attempt == 1 and system.fully_observed:
                _match_gradients(system, train)
            else:
                shooting = fit.shooting(train, plan.horizon)
                _best_random_guess(system, shooting, fit.guess_nodes(train, shooting.windows), plan.attempt)


def _best_random_guess(system: EquationSystem, shooting: Shooting, nodes: Tensor, attempt: int) -> None:
    """Set the parameters to the best of random guesses around the user's, wider in each later attempt.

    `raw` is logarithmic for a positive parameter. The term that a guess adds to all of `raw` is therefore a
    factor common to all rates, as a wrong unit of time would give.
    """
    raw = system.unknowns.raw
    guesses = (torch.randn(RANDOM_GUESSES, len(raw)) + torch.randn(RANDOM_GUESSES, 1)).to(raw)
    guesses *= min((1 + attempt) / 3, MAX_SPREAD)
    # Every second guess leaves at 0 the parameters that the user guessed as 0. Such a parameter is often in
    # an exponent, where a random value makes the simulation blow up.
    guesses[::2] *= 1 - system.constant(system.unknowns.sizeless)
    errors = []
    for guess in guesses:
        raw.copy_(guess)
        errors.append(shooting.variance(nodes))
    raw.copy_(guesses[int(np.argmin(errors))])


def _match_gradients(system: EquationSystem, records: Records) -> None:
    """Fit the parameters so that the trapezoidal rule on the field gives the observed changes between rows.

    Nothing is simulated, so no guess blows up, and none oscillates several times between two rows.
    """
    from scipy.optimize import approx_fprime, least_squares

    raw, states, features = system.unknowns.raw, system.observed_states(records), system.features_of(records)
    ends = np.flatnonzero(np.diff(records.record) == 0) + 1
    ends = ends[:: 1 + len(ends) // MAX_INTERVALS]
    before, after = states[ends - 1], states[ends]
    if system.data.impulses:
        after = after - system.jump(shared, system.constant(records.doses[ends]))
    span = system.constant((records.time[ends] - records.time[ends - 1]) / system.scales.time)[:, None]
    arguments = torch.cat([torch.cat([before, features[ends - 1]], 1), torch.cat([after, features[ends]], 1)])

    def residuals(values: np.ndarray) -> np.ndarray:
        raw.copy_(system.constant(values))
        rates = system.field(shared)(arguments).unflatten(0, (2, -1)).mean(0)
        errors = (span * rates - (after - before)).nan_to_num(FAILED).clamp(-FAILED, FAILED)
        # The prior grows only logarithmically, so it does not hold back a guess that is far off.
        return np.append(errors.cpu().numpy(), GUESS_PRIOR * np.arcsinh(values))

    def jacobian(values: np.ndarray) -> np.ndarray:
        # SciPy's own step is relative to the values, which start at 0, and assumes float64.
        return approx_fprime(values, residuals, torch.finfo(raw.dtype).eps ** 0.5)

    found = least_squares(residuals, np.zeros(len(raw)), jacobian, ftol=1e-4, max_nfev=MAX_EVALUATIONS)
    raw.copy_(system.constant(found.x))
