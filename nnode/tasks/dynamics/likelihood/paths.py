"""Predictions of a Neural SDE, whose intervals come from simulated paths.

The filter's Gaussian serves between observations. Over a long free run it would stay in one well of a
bistable system, and grow without limit along a limit cycle.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nnode.tasks.dynamics.free_run import FreeRun
from nnode.tasks.dynamics.intervals import MAX_DEVIATION, Calibration, Mixture
from nnode.tasks.dynamics.likelihood.filtering import extended_filter
from nnode.tasks.dynamics.likelihood.innovations import BATCH_CELLS, Innovations
from nnode.tasks.dynamics.likelihood.prediction import DRAWS, PROBE, Predictor, after_warmup, points_of
from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.simulation import integrate, observe_rows, window_features
from nnode.tasks.dynamics.systems.base import shared
from nnode.tasks.dynamics.windows import Windows

STEPS_PER_TIME_SCALE, MAX_STEPS = 16, 256
"""The steps of a path for each time scale, and at most between two points."""
MIN_PATH_POINTS = 2**15
"""Short records get more than `DRAWS` paths, for about this many points in all. With 256 paths, the coverage
of a 90% interval is off by about 0.02, and the errors of a few correlated points do not average out."""
MAX_WEIGHT_DEVIATION = 0.2
"""With hidden states, the largest standard deviation of the drawn weights in any direction. The weights are
of size 1, so a step this long is linear to about 4%."""


@dataclass(frozen=True)
class PathPredictor(Predictor):
    """Filters the warm-up, and then follows the drift. Paths with noise give the intervals."""

    def _simulate(
        self,
        records: Records,
        members: np.ndarray,
        warmup: Innovations,
        root: Tensor | None,
        seed: int,
        draws: int,
    ) -> tuple[Tensor, Tensor]:
        """Return the outputs and the scaled states of the records `members`, each [draws, points, columns].

        Each draw has its own start, process noise and weights of the drift. `root` is a square root of the
        covariance of the weights. If it is None, nothing is drawn, and the one path is that of the drift.
        """
        system, starts = self.system, records.edges[members]
        # [records, coordinates]: the fitted unknowns. `split` gives the weights and the noise's sizes.
        centre = warmup.coordinates(warmup.first_locals())
        filtered = extended_filter(system, self.variability, warmup.windows, *warmup.split(centre)[:2])
        rows = torch.arange(len(members), device=centre.device).repeat(draws)
        windows = Windows.cut(records, starts, records.edges[members + 1], system.centre).take(rows)
        # The free run begins at the `last` point of the warm-up, and `join` puts the two together again.
        last, time, signal, doses, join = after_warmup(system, windows, warmup.windows.take(rows))
        states, noise = filtered.mean[:, rows], {}
        field = drift = system.field(shared)
        if root is not None:
            rng = np.random.default_rng(seed)
            sizes, axes = torch.linalg.eigh(filtered.covariance.nan_to_num(0.0, 0.0, 0.0))
            normal = system.constant(rng.standard_normal(states.shape)) * sizes[:, rows].clamp(min=0).sqrt()
            states = states + (axes[:, rows] @ normal[..., None])[..., 0]
            moves = system.constant(rng.standard_normal((len(rows), root.shape[1]))) @ root.T
            moved = system.field(warmup.split(centre[rows] + PROBE * moves)[0])

            def field(z: Tensor) -> Tensor:
                # The covariance is that of the field linearised in its weights. The network itself is far
                # from linear in the directions that the data leave open.
                return (here := drift(z)) + (moved(z) - here) / PROBE

            gap = float(time.diff(dim=0).nan_to_num(0.0).max()) if len(time) > 1 else 0.0
            steps = min(1 + math.ceil(STEPS_PER_TIME_SCALE * gap / system.scales.time), MAX_STEPS)
            noise = {"diffusion": system.diffusion(shared), "method": "srk", "steps": steps, "seed": seed}
        start = states[last, torch.arange(len(rows))]
        jumps = system.jump(shared, doses) if system.data.impulses else None
        free = integrate(system, field, start.nan_to_num(0.0), time, signal, jumps, noise=noise)[0]
        states = join(states, free.where(start.isfinite(), torch.nan))
        outputs = observe_rows(system, shared, states, window_features(system, windows))
        outputs, states = (
            x.transpose(0, 1)[windows.inside.T].unflatten(0, (draws, -1)) for x in (outputs, states)
        )
        return outputs, states

    def _most_likely(
        self, records: Records, members: np.ndarray, warmup: Innovations, local: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._simulate(records, members, warmup, None, 0, 1)

    def mixtures(
        self, records: Records, run: FreeRun, root: Tensor, calibration: Calibration, level: float
    ) -> Iterator[Mixture]:
        """Yield the distribution of a new observation, for some records at a time: noise around each path.

        `root` is a square root of the covariance of the shared unknowns, [shared, k].
        """
        system, variability = self.system, self.variability
        if not system.fully_observed:
            # Hidden states can be rescaled or mixed with no effect on the outputs. The covariance is huge
            # along those curves in the weights, and a long straight step would leave them.
            directions, deviations, _ = torch.linalg.svd(root, full_matrices=False)
            root = directions * deviations.clamp(max=MAX_WEIGHT_DEVIATION)
        reach = MAX_DEVIATION * system.constant(system.scales.outputs.scale)
        for members, warmup, _ in self.batches(records):
            points = points_of(records, members)
            draws = max(MIN_PATH_POINTS // len(points), DRAWS)
            parts = np.array_split(np.arange(draws), min(math.ceil(draws * len(points) / BATCH_CELLS), draws))
            paths = [
                self._simulate(records, members, warmup, root, k, len(part))[0]
                for k, part in enumerate(parts)
            ]
            # A path that runs away would leave the search for a quantile too wide a bracket.
            centre = system.constant(run.outputs[points])
            means = variability.transform(torch.cat(paths).clamp(centre - reach, centre + reach))
            deviations = variability.variance(means, variability.log_noise.detach()[None]).sqrt()
            yield Mixture(points, means, deviations, [kind == "log" for kind in variability.kinds])
