"""The free run of whole records: a start estimated from the warm-up, and no observation after it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.residuals import ErrorModel
from nnode.tasks.dynamics.shooting import Shooting
from nnode.tasks.dynamics.simulation import simulate
from nnode.tasks.dynamics.systems.base import System, shared
from nnode.tasks.dynamics.systems.encoded import EncodedSystem
from nnode.tasks.dynamics.windows import Windows, batches_by_length

BATCH_CELLS = 2**21
"""The points times the states that are simulated at once."""
START_ITERATIONS = 20
"""The most Gauss-Newton steps that fit a start to its warm-up."""


class FreeRun(NamedTuple):
    """`outputs` [points, outputs] and `states` [points, states] in the user's units, NaN after a failure."""

    outputs: np.ndarray
    states: np.ndarray


def free_run(
    system: System,
    error_model: ErrorModel,
    records: Records,
    guess: Tensor | None = None,
    node_prior: float | None = None,
) -> FreeRun:
    """Simulate each record from the state that fits its warm-up best, or that the system's encoder gives.

    Args:
        system: The model.
        error_model: Measures the fit to the warm-up.
        records: What to simulate.
        guess: [records, states], the first guess of each start. Default: from the first outputs.
        node_prior: The fit to the warm-up adds the squares of node_prior·(x − `system.centre`) for each
            hidden state x. The default, `system.noise`, makes that a prior of unit variance.
    """
    outputs = np.empty((len(records.time), len(system.data.outputs)))
    states = np.empty((len(records.time), system.size))
    offset, factor = system.units()
    node_prior = float(system.noise) if node_prior is None else node_prior
    for members in batches_by_length(np.diff(records.edges), BATCH_CELLS // system.size):
        starts = records.edges[members]
        warmup = Windows.cut(records, starts, starts + records.warmup[members], system.centre)
        if isinstance(system, EncodedSystem):
            nodes = system.encode(warmup)[:, : system.size]
        else:
            shooting = Shooting(system, warmup, error_model, node_prior)
            first = shooting.observed_nodes() if guess is None else guess[members]
            nodes = shooting.fit_nodes(first, START_ITERATIONS)
        windows = Windows.cut(records, starts, records.edges[members + 1], system.centre)
        run, inside = simulate(system, windows, nodes), windows.inside
        points = windows.points[inside].cpu().numpy()
        outputs[points] = run.outputs[inside].cpu().numpy()
        states[points] = (run.states[inside] * factor + offset).cpu().numpy()
    return FreeRun(outputs, states)


def start_nodes(system: System, records: Records, run: FreeRun) -> Tensor:
    """Return [records, states]: the scaled state that each record of `run` starts from, before any dose."""
    first, (offset, factor) = records.edges[:-1], system.units()
    starts = (system.constant(run.states[first]) - offset) / factor
    if not system.data.impulses:
        return starts
    # `shared` gives all records the system's own weights.
    return starts - system.jump(shared, system.constant(records.doses[first]))


def free_run_error(error_model: ErrorModel, records: Records, run: FreeRun) -> float:
    """Return the mean squared residual of `run` over the observations after the warm-up."""
    simulated, observed = (torch.from_numpy(a[records.scored])[None] for a in (run.outputs, records.outputs))
    return float(error_model(simulated, observed)[0].square().sum() / (~observed.isnan()).sum())
