"""A trained model as its user sees it: the free run of any records, and the uncertainty along it."""

from collections.abc import Iterable

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor, nn

from nnode.errors import RunError
from nnode.tasks.dynamics.free_run import FreeRun, free_run
from nnode.tasks.dynamics.intervals import (
    COVERAGE_LEVEL,
    Calibration,
    Mixture,
    bounds,
    error_sizes,
    least_squares_mixture,
)
from nnode.tasks.dynamics.likelihood.prediction import Predictor
from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.residuals import ErrorModel
from nnode.tasks.dynamics.systems.base import System
from nnode.tasks.dynamics.uncertainty import Uncertainty


class Simulator(nn.Module):
    """Runs `system`: by `predictor` if it was fitted by likelihood, and otherwise under `error_model`.

    Its only state is the buffer `root`, a square root of the covariance of the weights. That and
    `calibration` are None until `calibrate`, and in a run from before there were intervals.
    """

    root: Tensor | None

    def __init__(
        self,
        system: System,
        error_model: ErrorModel,
        predictor: Predictor | None,
        calibration: Calibration | None,
    ) -> None:
        super().__init__()
        # The task stores the system, so here it must not become a submodule.
        self.__dict__["system"] = system
        self.error_model, self.predictor, self.calibration = error_model, predictor, calibration
        self.register_buffer("root", torch.zeros(calibration.root_shape).double() if calibration else None)

    system: System

    def run(self, records: Records, guess: Tensor | None = None) -> FreeRun:
        """Simulate each record from its warm-up. `guess` [records, states] is a first guess of the starts."""
        if self.predictor:
            return self.predictor.free_run(records, guess)
        return free_run(self.system, self.error_model, records, guess)

    def mixtures(self, records: Records, run: FreeRun, level: float = COVERAGE_LEVEL) -> Iterable[Mixture]:
        """Return the predictive distribution of a new observation at each point of `run`.

        Each `Mixture` of Gaussians covers some of the points. Its spread is adjusted to suit an interval of
        probability `level`, by default `COVERAGE_LEVEL`.
        """
        if self.root is None or self.calibration is None:
            raise RunError("This run was stored without what intervals need. Train it again to get them.")
        if self.predictor:
            return self.predictor.mixtures(records, run, self.root, self.calibration, level)
        return [
            least_squares_mixture(
                self.system, self.error_model, records, run, self.root, self.calibration, level
            )
        ]

    def bounds(self, records: Records, run: FreeRun, level: float = COVERAGE_LEVEL) -> np.ndarray:
        """Return [2, points, outputs]: the limits that hold a new observation with the chance `level`."""
        return bounds(self.mixtures(records, run, level), records, level)

    def calibrate(
        self, uncertainty: Uncertainty | None, residuals: Tensor, check: tuple[Records, FreeRun] | None
    ) -> Calibration:
        """Set `root` and `calibration`, and return the latter.

        Args:
            uncertainty: That of the weights, or None if it is not known.
            residuals: [points, windows, outputs] of the fit, NaN where there is none.
            check: A free run, held out if possible, whose errors the intervals are widened to cover. That
                allows for a model that is wrong, as a black box always is. None leaves them as they are. A
                fit by likelihood has its own model of the noise, and ignores this.
        """
        count = int((~residuals.isnan()).sum())
        self.root = (uncertainty.root if uncertainty else torch.zeros(0, 0)).double().contiguous()
        # The degrees of freedom of the noise's estimated size, and those of the weights' covariance.
        noise_freedom, freedom = (
            (uncertainty.noise_freedom, uncertainty.freedom) if uncertainty else (count, count)
        )
        self.calibration = Calibration(
            root_shape=(len(self.root), self.root.shape[1]), noise_freedom=noise_freedom, freedom=freedom
        )
        if self.predictor:
            return self.calibration
        noise = (
            (residuals.square().nanmean((0, 1)).nan_to_num(1.0) * max(count / noise_freedom, 1))
            .sqrt()
            .cpu()
            .numpy()
        )
        noise = noise if self.error_model.logarithmic else noise * self.error_model.scale
        self.calibration = self.calibration.model_copy(
            update={"noise": noise.tolist(), "factors": [1.0] * len(noise)}
        )
        if check:
            (mixture,) = self.mixtures(*check)
            columns = (sizes[np.isfinite(sizes)] for sizes in error_sizes(check[0], mixture).T)
            normal = ndtri((1 + COVERAGE_LEVEL) / 2)
            # The added 0 gives a quantile to an output that has no observation.
            factors = [float(np.quantile(np.append(sizes, 0), COVERAGE_LEVEL) / normal) for sizes in columns]
            self.calibration = self.calibration.model_copy(
                update={"factors": np.maximum(factors, 1).tolist()}
            )
        return self.calibration
