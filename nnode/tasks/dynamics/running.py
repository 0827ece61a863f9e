"""The free run of whole records: a start estimated from the first rows, and no observation after them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nnode.tasks.dynamics.misfit import Misfit
from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.shooting import Shooting
from nnode.tasks.dynamics.simulation import simulate
from nnode.tasks.dynamics.systems.base import System
from nnode.tasks.dynamics.systems.encoded import EncodedSystem
from nnode.tasks.dynamics.windows import Windows, similar_lengths

BATCH_CELLS = 2**21
ROUNDS = 20


@dataclass(frozen=True)
class FreeRun:
    """[points, ·] in the user's units, NaN after a failure."""

    outputs: np.ndarray
    states: np.ndarray


def estimate(system: System, misfit: Misfit, seen: Windows, guess: Tensor | None, pull: float) -> Tensor:
    if isinstance(system, EncodedSystem):
        return system.encode(seen)[:, : system.size]
    nodes = system.guess(seen.outputs[0].nanmean(1)) if guess is None else guess
    return Shooting(system, seen, misfit, pull).settle(nodes, ROUNDS)


def free_run(
    system: System,
    misfit: Misfit,
    records: Records,
    guess: Tensor | None = None,
    pull: float | None = None,
) -> FreeRun:
    """`guess` holds a state for each record from which its estimate sets out."""
    outputs = np.empty((len(records.time), len(system.data.outputs)))
    states = np.empty((len(records.time), system.size))
    offset, factor = system.units()
    pull = float(system.noise) if pull is None else pull
    for members in similar_lengths(np.diff(records.edges), BATCH_CELLS // system.size):
        starts = records.edges[members]
        seen = Windows.cut(records, starts, starts + records.warmup[members], system.centre)
        nodes = estimate(system, misfit, seen, None if guess is None else guess[members], pull)
        windows = Windows.cut(records, starts, records.edges[members + 1], system.centre)
        run, inside = simulate(system, windows, nodes), windows.inside
        points = windows.points[inside].cpu().numpy()
        outputs[points] = run.outputs[inside].cpu().numpy()
        states[points] = (run.states[inside] * factor + offset).cpu().numpy()
    return FreeRun(outputs, states)


def free_error(misfit: Misfit, records: Records, run: FreeRun) -> float:
    """The mean squared residual after the warm-up."""
    simulated, observed = (torch.from_numpy(a[records.scored])[None] for a in (run.outputs, records.outputs))
    return float(misfit(simulated, observed)[0].square().sum() / (~observed.isnan()).sum())
