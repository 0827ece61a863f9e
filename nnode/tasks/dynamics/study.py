"""The data of one training run, and what the two ways of training share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from nnode.config.train import Train
from nnode.contract import Stage
from nnode.errors import ConfigError, ModelError
from nnode.nn.losses import get_loss
from nnode.tasks.dynamics.baseline import fit_baseline
from nnode.tasks.dynamics.misfit import FAILED, LEAST_SQUARES, Misfit
from nnode.tasks.dynamics.parts import Cutter
from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.running import FreeRun, free_error, free_run
from nnode.tasks.dynamics.systems.base import System, shared
from nnode.tasks.dynamics.systems.statespace import Linear

GROWTH = 3
LINEAR_HORIZON = 256


def ladder(first: int, last: int) -> list[int]:
    """Horizons from `first` to `last`, each about `GROWTH` times the one before."""
    if first >= last:
        return [last]
    count = max(round(np.log(last / first) / np.log(GROWTH)), 1)
    return sorted(set(np.geomspace(first, last, count + 1).round().astype(int).tolist()))


class Study(ABC):
    def __init__(
        self,
        config: Any,
        system: System,
        linear: Linear,
        misfit: Misfit,
        cutter: Cutter,
        train: Records,
        scratch: dict[str, Tensor],
    ) -> None:
        self.config, self.system, self.linear, self.misfit = config, system, linear, misfit
        self.cutter, self.train, self.scratch = cutter, train, scratch
        self.parts = cutter.parts
        self.longest = int(np.bincount(train.record, train.observed).max())
        """The observed points of the longest training record."""
        self.loss: Callable[[Tensor, Tensor], Tensor] | None = None
        """The loss, unless it is least squares."""

    @abstractmethod
    def defaults(self) -> dict[str, Any]: ...

    @abstractmethod
    def stages(self, train: Train) -> list[Stage]: ...

    @abstractmethod
    def validation(self) -> Records: ...

    def test(self) -> Records:
        return self.cutter.records(self.parts.test)

    def scored(self, part: str) -> tuple[Records, FreeRun]:
        """The records of a part, and the trained model's run over them."""
        records = self.train if part == "train" else self.test() if part == "test" else self.validation()
        return records, free_run(self.system, self.misfit, records)

    def baseline(self, records: Records, part: str) -> FreeRun:
        misfit = Misfit(tuple(self.system.scales.outputs.scale))
        return free_run(self.linear, misfit, self.starting(records) if part == "train" else records)

    def starting(self, train: Records) -> Records:
        """Training records whose warm-up is all that their start was fitted to."""
        return replace(train, warmup=np.minimum(self.config.data.warmup, np.diff(train.edges)))

    def recentre(self, run: FreeRun) -> None:
        """From now on, a new record's start is sought near those of the training run."""
        system, first = self.system, self.train.edges[:-1]
        offset, factor = system.units()
        starts = (system.constant(run.states[first]) - offset) / factor
        if system.data.impulses:
            starts = starts - system.jump(shared, system.constant(self.train.doses[first]))
        centre = starts.nanmean(0)
        system.centre.copy_(centre.where(centre.isfinite(), system.centre))

    def parameters(self) -> dict[str, Any]:
        """What the metrics say of named numbers."""
        return {}

    @cached_property
    def shortest(self) -> int:
        """A horizon that shows the motion and holds more observations than a start has unknowns."""
        density = (~np.isnan(self.train.outputs)).any(1).sum() / self.train.observed.sum()
        return max(2 * self.system.scales.rows, int(2 * min(self.system.size, 16) / density) + 1)

    def fit_baseline(self) -> None:
        """A linear model spends spare states on drifts, so one with fewer may take its place."""
        linear, data = self.linear, self.config.data
        horizons = ladder(self.shortest, min(self.longest, max(LINEAR_HORIZON, 2 * self.shortest)))
        fit_baseline(linear, self.train, horizons)
        least = max(len(data.outputs), 2)
        if linear.size > least:
            small = Linear(data, linear.scales, least, linear.options).to(linear.centre).requires_grad_(False)
            fit_baseline(small, self.train, horizons)
            records, misfit = self.train, Misfit(tuple(linear.scales.outputs.scale))
            if len(self.parts.validation):
                lead = max(data.warmup, 2 * self.shortest)
                records = self.cutter.records(self.parts.validation, self.parts.train, lead, replaces=True)
            errors = [free_error(misfit, records, free_run(one, misfit, records)) for one in (small, linear)]
            if errors[0] < errors[1]:
                linear.adopt(small)
                linear.centre.zero_()[:least] = small.centre

    def choose_loss(self, train: Train, *others: str) -> None:
        if train.loss not in (*LEAST_SQUARES, *others):
            try:
                self.loss = get_loss(train.loss or "mse")
            except ModelError as error:
                known = ", ".join([*LEAST_SQUARES, *others])
                raise ConfigError(
                    f"train.loss: {error} Dynamics usually takes {known}.", "train.loss"
                ) from None

    def other_loss(self, simulated: Tensor, observed: Tensor) -> Tensor:
        """The chosen loss of the observed cells, as one column in units of each output's spread."""
        assert self.loss
        scaler, seen = self.system.scales.outputs, ~observed.isnan()
        mean, scale = self.system.constant(scaler.mean), self.system.constant(scaler.scale)
        simulated = ((simulated - mean) / scale).nan_to_num(FAILED)[:, :, None].expand_as(observed)
        return self.loss(simulated[seen][:, None], ((observed - mean) / scale)[seen][:, None])
