"""First guesses of the parameters of equations, other than the user's own."""

import numpy as np
import torch
from torch import Tensor

from nnode.tasks.dynamics.misfit import FAILED
from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.scales import filled, means
from nnode.tasks.dynamics.shooting import Shooting
from nnode.tasks.dynamics.systems.base import shared
from nnode.tasks.dynamics.systems.equations import EquationSystem

CANDIDATES, WIDEST = 16, 2.0
MOST_INTERVALS, MOST_TRIALS = 2000, 40
RIDGE = 1e-2


def draw_guess(system: EquationSystem, shooting: Shooting, nodes: Tensor, attempt: int) -> None:
    """Take the best of random guesses. Each has a factor common to all parameters, as a wrong pace would."""
    raw = system.unknowns.raw
    candidates = (torch.randn(CANDIDATES, len(raw)) + torch.randn(CANDIDATES, 1)).to(raw)
    candidates *= min((1 + attempt) / 3, WIDEST)
    errors = []
    for candidate in candidates:
        raw.copy_(candidate)
        errors.append(shooting.variance(nodes))
    raw.copy_(candidates[int(np.argmin(errors))])


def match_slopes(system: EquationSystem, records: Records) -> None:
    """Fit the field to the changes between rows, where every state is measured.

    Nothing is simulated, so no guess blows up, and none swings several times between two rows.
    """
    from scipy.optimize import least_squares

    scaler, raw = system.scales.outputs, system.unknowns.raw
    ends = np.flatnonzero(np.diff(records.record) == 0) + 1
    ends = ends[:: -(-len(ends) // MOST_INTERVALS)]
    states = system.guess(system.constant(scaler.inverse(filled(records, scaler.transform(means(records))))))
    given = system.constant(np.hstack([records.inputs, records.covariates[records.record]]))
    time = torch.from_numpy(records.time).to(given.device)
    features = system.features(given, time, time)
    before, after = states[ends - 1], states[ends]
    if system.data.impulses:
        after = after - system.jump(shared, system.constant(records.doses[ends]))
    span = ((time[ends] - time[ends - 1]) / system.scales.time).to(given)[:, None]
    rows = torch.cat([torch.cat([before, features[ends - 1]], 1), torch.cat([after, features[ends]], 1)])

    def residuals(values: np.ndarray) -> np.ndarray:
        raw.copy_(system.constant(values))
        rates = system.field(shared)(rows).unflatten(0, (2, -1)).mean(0)
        errors = (span * rates - (after - before)).nan_to_num(FAILED).clamp(-FAILED, FAILED)
        # The ridge keeps a parameter of which the slopes say nothing at the user's guess.
        return np.append(errors.cpu().numpy(), RIDGE * np.arcsinh(values))

    step = torch.finfo(raw.dtype).eps ** 0.4
    found = least_squares(residuals, np.zeros(len(raw)), diff_step=step, ftol=1e-4, max_nfev=MOST_TRIALS)
    raw.copy_(system.constant(found.x))
