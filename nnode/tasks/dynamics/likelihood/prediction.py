"""Free runs of a model fitted by likelihood, and the distribution of a new observation along them.

A record's *locals* are its random effects, then its initial state if that is fitted. They are estimated from
its *warm-up*, the first points. The *shared* unknowns are the weights and variances that all records have.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from nnode.tasks.dynamics.free_run import FreeRun, start_nodes
from nnode.tasks.dynamics.intervals import Calibration, Mixture, inverse_root, student_widening
from nnode.tasks.dynamics.likelihood.conditional import Conditional, fit_locals
from nnode.tasks.dynamics.likelihood.filtering import extended_filter, linearised, propagate
from nnode.tasks.dynamics.likelihood.innovations import Innovations
from nnode.tasks.dynamics.likelihood.marginal import linearise
from nnode.tasks.dynamics.likelihood.variability import Variability
from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.simulation import observe_rows, simulate, window_features
from nnode.tasks.dynamics.systems.base import System
from nnode.tasks.dynamics.windows import Windows, batches_by_length

BATCH_POINTS = 2**12
"""The points of the records that are predicted at once. Each is simulated for every draw."""
DRAWS = 256
"""Sobol points that stand for the distribution of a record's locals."""
START_PRECISION = 1.0
"""A hidden state that the warm-up does not show is as uncertain as it is large."""
PROBE = 1e-3
"""The finite difference by which the uncertainty of the shared unknowns is carried to the outputs."""


@dataclass(frozen=True)
class Predictor:
    """Simulates records with the effects and the start that their warm-up makes most likely."""

    system: System
    variability: Variability

    def batches(
        self, records: Records, guess: Tensor | None = None
    ) -> Iterator[tuple[np.ndarray, Innovations, Conditional]]:
        """Yield the indices of some records, the model on their warm-ups, and their most likely locals.

        `guess` is [records, states], the first guess of each start. Default: from the first outputs.
        """
        for members in batches_by_length(np.diff(records.edges), BATCH_POINTS):
            starts, lengths = records.edges[members], records.warmup[members]
            warmup = Windows.cut(records, starts, starts + np.maximum(lengths, 1), self.system.centre)
            warmup.outputs[:, torch.from_numpy(lengths == 0)] = torch.nan
            innovations = Innovations(self.system, self.variability, warmup)
            first = innovations.first_locals(None if guess is None else guess[members])
            yield members, innovations, fit_locals(innovations, first, START_PRECISION)

    def _moments(
        self, records: Records, members: np.ndarray, innovations: Innovations, coordinates: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Simulate the records `members` at each of `coordinates` [draws, members, coordinates].

        Returns:
            The outputs, the variance of a transformed observation, and the scaled states. Each is
            [draws, points, columns], over the points of one member after another.
        """
        system, variability, starts = self.system, self.variability, records.edges[members]
        whole = Windows.cut(records, starts, records.edges[members + 1], system.centre)
        parts = []
        for some in coordinates.split(max(replace(innovations, windows=whole).batch_rows // len(members), 1)):
            rows = torch.arange(len(members), device=some.device).repeat(len(some))
            windows, (w, log_noise, nodes) = whole.take(rows), innovations.split(some.flatten(0, 1))
            signal, variance = window_features(system, windows), system.constant(0.0)
            if system.stochastic:
                warmup = innovations.windows.take(rows)
                states, covariance = self._forecast(windows, warmup, innovations, some.flatten(0, 1))
                outputs = observe_rows(system, w, states, signal)
                sensor = linearised(system, variability, w, states, signal)[1]
                variance = (sensor @ covariance * sensor).sum(-1)
            else:
                run = simulate(system, windows, nodes, w)
                states, outputs = run.states, run.outputs
            variance = variance + variability.variance(variability.transform(outputs), log_noise)
            inside = windows.inside.T
            parts.append(
                [x.transpose(0, 1)[inside].unflatten(0, (len(some), -1)) for x in (outputs, variance, states)]
            )
        outputs, variance, states = map(torch.cat, zip(*parts, strict=True))
        return outputs, variance, states

    def _forecast(
        self, windows: Windows, warmup: Windows, innovations: Innovations, coordinates: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the state's mean and covariance along `windows`: filtered in the `warmup`, then free."""
        w, log_noise, _ = innovations.split(coordinates)
        filtered = extended_filter(self.system, self.variability, warmup, w, log_noise)
        last, time, signal, doses, join = after_warmup(self.system, windows, warmup)
        row = torch.arange(len(last))
        free = propagate(
            self.system, w, (filtered.mean[last, row], filtered.covariance[last, row]), time, signal, doses
        )
        mean, covariance = map(join, filtered[:2], free, strict=True)
        return mean, covariance

    def _most_likely(
        self, records: Records, members: np.ndarray, warmup: Innovations, local: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the outputs and the scaled states of the records `members`, each [1, points, columns]."""
        outputs, _, states = self._moments(records, members, warmup, warmup.coordinates(local)[None])
        return outputs, states

    def free_run(self, records: Records, guess: Tensor | None = None) -> FreeRun:
        """Simulate each record. `guess` is as in `batches`."""
        outputs, states = (
            np.empty((len(records.time), size)) for size in (records.outputs.shape[2], self.system.size)
        )
        for members, innovations, conditional in self.batches(records, guess):
            simulated, scaled = self._most_likely(records, members, innovations, conditional.local)
            points, (offset, factor) = points_of(records, members), self.system.units()
            outputs[points], states[points] = (
                simulated[0].cpu().numpy(),
                (scaled[0] * factor + offset).cpu().numpy(),
            )
        return FreeRun(outputs, states)

    def mixtures(
        self, records: Records, run: FreeRun, root: Tensor, calibration: Calibration, level: float
    ) -> Iterator[Mixture]:
        """Yield the distribution of a new observation along `run`, for some records at a time.

        The locals are drawn given the warm-up, since effects act nonlinearly. Each draw gives a Gaussian,
        to whose variance the uncertainty of the shared unknowns is added to first order. `root` is a square
        root of their covariance, [shared, k]. The tails are widened to be right for an interval of `level`.
        """
        transform, logarithmic = (
            self.variability.transform,
            [kind == "log" for kind in self.variability.kinds],
        )
        widening = [student_widening(level, one) for one in (calibration.noise_freedom, calibration.freedom)]
        guess = start_nodes(self.system, records, run).nan_to_num(0.0)
        for members, innovations, conditional in self.batches(records, guess):
            centre = innovations.coordinates(conditional.local)
            moves = root.T[:, None, : innovations.common].repeat(1, len(members), 1)
            moves = torch.nn.functional.pad(moves, (0, centre.shape[1] - innovations.common))
            draws = centre[None]
            if innovations.local:
                following = linearise(innovations, conditional.local).sensitivity @ root
                moves[..., innovations.local] += following.permute(2, 0, 1)
                draws = centre.repeat(DRAWS, 1, 1)
                draws[..., innovations.local] += _deviations(conditional, innovations.effects, widening[1])
            lengths = moves.abs().amax((1, 2), keepdim=True).clamp(min=PROBE) / PROBE
            probes = torch.cat([centre[None], centre + moves / lengths])
            probed = transform(self._moments(records, members, innovations, probes)[0])
            uncertainty = ((probed[1:] - probed[0]) * lengths).square().nansum(0)
            outputs, variance, _ = self._moments(records, members, innovations, draws)
            means = transform(outputs)
            # An individual whose output is near zero is uncertain in proportion.
            uncertainty = uncertainty * (means / probed[0]).square().nan_to_num(1.0).clamp(max=1)
            deviations = widening[0] * (variance + uncertainty).sqrt()
            yield Mixture(points_of(records, members), means, deviations, logarithmic)


def after_warmup(
    system: System, windows: Windows, warmup: Windows
) -> tuple[Tensor, Tensor, Tensor, Tensor, Callable[[Tensor, Tensor], Tensor]]:
    """Shift each of the `windows` so that it begins at the last point of its `warmup`.

    Returns:
        The index [rows] of that point; the shifted times, features and doses, each [points, rows, ...]; and a
        function that joins values along the warm-up and values along the shifted windows into ones along
        `windows`.
    """
    count, last = len(windows.time), warmup.inside.sum(0) - 1
    point, row = torch.arange(count, device=last.device)[:, None], torch.arange(len(last))
    later = (point + last).clamp(max=count - 1)
    time = windows.time[later, row].where(point + last < count, torch.nan)
    signal, doses = window_features(system, windows)[later, row], windows.doses[later, row]
    place = torch.where(point <= last, point, len(warmup.time) + point - last)
    return last, time, signal, doses, lambda *parts: torch.cat(parts)[place, row]


def points_of(records: Records, members: np.ndarray) -> np.ndarray:
    """Return the points of the records `members`, one record after another."""
    return np.concatenate([np.arange(records.edges[one], records.edges[one + 1]) for one in members])


def _deviations(conditional: Conditional, effects: int, widening: float) -> Tensor:
    """Return [draws, blocks, locals]: draws of the locals less their mode, with the `effects` widened."""
    size = conditional.local.shape[1]
    uniform = torch.quasirandom.SobolEngine(size, scramble=True, seed=0).draw(DRAWS, dtype=torch.float64)
    normal = torch.special.ndtri(uniform).to(conditional.local)
    least = START_PRECISION * (torch.arange(size) >= effects).to(normal)
    deviations = (inverse_root(conditional.information, least) @ normal.T).permute(2, 0, 1)
    deviations[..., :effects] *= widening
    return deviations
