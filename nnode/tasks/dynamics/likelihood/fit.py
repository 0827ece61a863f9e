"""A fit by maximum likelihood: its unknowns, the start of each attempt, and its estimates."""

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from nnode.errors import ConfigError, DataError, TrainingError
from nnode.leastsq import Covariance
from nnode.tasks.dynamics.fit import Split
from nnode.tasks.dynamics.free_run import FreeRun
from nnode.tasks.dynamics.likelihood.conditional import fit_locals
from nnode.tasks.dynamics.likelihood.innovations import Innovations, precision
from nnode.tasks.dynamics.likelihood.marginal import (
    information_root,
    linearise,
    minus_2_log_likelihood,
    scoring_rows,
)
from nnode.tasks.dynamics.likelihood.prediction import Predictor
from nnode.tasks.dynamics.multistart import LM_STEPS, NO_SIMULATION, ShootingFit
from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.schedule import Role, StagePlan
from nnode.tasks.dynamics.simulation import simulate
from nnode.tasks.dynamics.state import Attempt, Maximum
from nnode.tasks.dynamics.systems.equations import EquationSystem
from nnode.tasks.dynamics.uncertainty import Uncertainty, allow_for_correlation, effect_units
from nnode.tasks.dynamics.windows import Windows

ATTEMPT_SHARE = 8
"""Each stage's part of `train.steps`, in the units of `StagePlan.share`."""
FIRST_SPREAD = 0.4
"""The first guess of each spread: a variation of 40% between records."""
FIRST_PROPORTION = 0.3
"""The largest first guess of a relative noise."""
MIN_GAIN = 0.1
"""An attempt must lower −2 ln L by this much. Of equal fits, the earlier one then stays."""
SAME_MAXIMUM = 2.0
"""Attempts agree if their −2 ln L differ by less. No test could tell such fits apart."""
FINITE_DIFFERENCE_CUTOFF = 1e-4
"""A combination of unknowns whose relative effect is smaller may have none: differences cannot tell."""
WEAK_INFORMATION, MAX_PROBES, PROBE = 4.0, 4, 0.05
"""Directions with less information, a standard error above 0.5 in `raw`, are probed: how many, how far."""
RESTART_SPREAD = 0.7
"""The standard deviation of a restart's guess around the user's, on the scale of `Bounded.raw`."""


class LikelihoodFit(ShootingFit):
    """Maximises the likelihood, from the pooled least-squares fit that `ShootingFit` finds first.

    A system with process noise does not follow its equations for long, so it has no such fit to start from.
    `predictor` has the system and its `Variability`. The other arguments are those of `Fit`.
    """

    system: EquationSystem
    tolerances = (0.05, 1e-3)
    """An attempt, and the final fit, have converged once a step promises to lower −2 ln L by less. One
    standard error makes 1."""

    def __init__(self, predictor: Predictor, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.predictor, self.variability = predictor, predictor.variability
        if self.variability.varying and len(self.train) < 2:
            name = list(self.system.model.parameters)[self.variability.varying[0]]
            key = f"model.parameters.{name}.varies"
            raise ConfigError(f"{key} needs several training records. Set data.group.", key)

    @cached_property
    def shared(self) -> list[Tensor]:
        """The unknowns that all records share."""
        return [*self.weights, *(one for one in self.variability.parameters() if one.numel())]

    def flat_shared(self) -> Tensor:
        """Return `shared` as one vector."""
        return torch.cat([one.flatten() for one in self.shared])

    def _set_shared(self, flat: Tensor) -> None:
        for one, values in zip(self.shared, flat.split(list(map(torch.numel, self.shared))), strict=True):
            one.copy_(values.view_as(one))

    def mask(self, chosen: list[Tensor]) -> Tensor:
        """Return a mask [shared] of the entries of the `chosen` tensors."""
        return (
            torch.cat([one.new_full((one.numel(),), id(one) in map(id, chosen)) for one in self.shared]) > 0
        )

    def logarithmic(self) -> Tensor:
        """Return a mask [shared] of the unknowns that are logarithms or logits."""
        mask, bounded = self.mask(list(self.variability.parameters())), self.system.unknowns.bounded
        mask[: len(bounded)] = self.system.constant(bounded) > 0
        return mask

    def prior_factors(self) -> Tensor:
        """Return [shared]: the factor that makes each network weight a residual of its prior, else 0."""
        penalty = 1.0 if self.config.model.penalty is None else self.config.model.penalty
        return self.mask(self.system.penalised()).double() * penalty**0.5

    @property
    def adapts_prior(self) -> bool:
        """Whether `adapt_prior` is to be called before each step."""
        return False

    def adapt_prior(self, information: Tensor) -> None:
        """Change `prior_factors` to suit the data's `information` [shared, shared]."""
        raise NotImplementedError

    def plans(self) -> list[StagePlan]:
        """Return the stages of the pooled fit, without its final one."""
        if self.system.stochastic or not self.weights:
            return []
        plans = [plan for plan in super().plans() if plan.role is not Role.FINAL]
        # Effects change the fit so much that restarts are better spent on the likelihood itself.
        return [plan for plan in plans if not (plan.attempt and self.variability.varying)]

    @property
    def attempts(self) -> int:
        """The most attempts. If only the noise is new, the pooled fit's own restarts have done the search."""
        return 1 + self.config.model.restarts * bool(self.variability.varying or self.system.stochastic)

    def defaults(self) -> dict[str, Any]:
        """Return the `train.*` defaults."""
        defaults, shares = super().defaults(), sum(plan.share for plan in self.plans())
        rate = defaults["steps"] / shares if shares else LM_STEPS
        return defaults | {"steps": round(rate * (shares + ATTEMPT_SHARE * (self.attempts + 1)))}

    def _horizon(self, records: Records) -> int:
        """Return the longest window. Only a chaotic or very long record without effects is cut."""
        attempt = self.state.attempt
        if self.variability.varying or not self.plans():
            return len(records.time)
        return attempt.horizon if attempt.chaotic else self.horizon_limit

    def innovations(self, records: Records) -> Innovations:
        """Return the model on all observations of `records`."""
        no_limit = 2 * len(records.time)
        windows = Windows.cover(records, self._horizon(records), no_limit, self.system.centre)
        return Innovations(self.system, self.variability, windows)

    def first_locals(self, records: Records, innovations: Innovations) -> Tensor:
        """Return [blocks, locals]: no effects, and the starts that the pooled fit found."""
        return innovations.first_locals(self.guess_nodes(records, innovations.windows))

    def initialise(self, attempt: int) -> None:
        """Set the unknowns for the attempt with this number, from 0."""
        system, state = self.system, self.state
        if attempt == 0:
            state.agreements = 0
        if attempt == 0 and not self.plans():
            self.fit_baseline()
            if isinstance(system, EquationSystem):  # a subclass fits a black box
                system.calibrate(self.train)
            row_states = system.centre.repeat(len(self.train.table.lines), 1)
            row_states[self.final_records.rows] = system.observed_states(self.final_records)
            state.attempt = Attempt(row_states=row_states, horizon=self.longest_horizon)
        self.first_guess(attempt)
        self._guess_noise(self.innovations(self.train))

    def first_guess(self, attempt: int) -> None:
        """Start from the pooled fit if there is one, then from the user's guess, then from random ones."""
        system, raw, pooled = self.system, self.system.unknowns.raw, bool(self.plans())
        if pooled:
            self.restore_best()
        else:
            system.initialise_networks()
        from_guess = 1 if pooled else 0
        if attempt > from_guess:
            raw.copy_(RESTART_SPREAD * torch.randn(len(raw)).to(raw))
        elif attempt == from_guess:
            raw.zero_()
        unbounded = ~self.logarithmic()[self.variability.varying]
        sizes = raw[self.variability.varying].abs().clamp(min=1).where(unbounded, 1.0)
        self.variability.log_spread.copy_((FIRST_SPREAD * sizes).log())

    def _guess_noise(self, innovations: Innovations) -> None:
        """Size the noise by a simulation's errors or, under process noise, by the changes between rows."""
        system, variability, windows = self.system, self.variability, innovations.windows
        observed = variability.transform(windows.outputs)
        if system.stochastic:
            errors = observed.diff(dim=0) / 2
        else:
            simulated = simulate(system, windows, self.guess_nodes(self.train, windows)).outputs[:, :, None]
            self._check_zeros(windows, simulated)
            errors = observed - variability.transform(simulated)
        sizes, levels = (x.square().flatten(0, 2).nanmean(0).sqrt() for x in (errors, observed))
        sizes = sizes.where(sizes > 0, levels).minimum(levels).nan_to_num(1.0).clamp(min=1e-100)
        for place, (output, kind) in enumerate(variability.components):
            size = float(sizes[output]) / (2 if variability.varying else 1)
            if kind == "proportional":
                size = min(size / max(float(levels[output]), size), FIRST_PROPORTION)
            variability.log_noise[place] = math.log(size)

    def _check_zeros(self, windows: Windows, simulated: Tensor) -> None:
        """Refuse an observation that has no chance, since the model and its noise are exactly 0 there."""
        relative = (
            self.system.constant([kind in ("proportional", "log") for kind in self.variability.kinds]) > 0
        )
        impossible = (simulated == 0) & (windows.outputs.abs() > 0) & relative
        for point, window, _, output in impossible.nonzero()[:1].tolist():
            row = int(np.argmax(self.train.point == int(windows.points[point, window])))
            name, kind = self.system.data.outputs[output], self.variability.kinds[output]
            raise DataError(
                f"{self.train.table.where(row, name)}: the model gives exactly 0 here, so {kind} noise "
                f"cannot explain the observation. Set model.noise.{name}: combined, or empty the cell."
            )

    @property
    def maxima_agree(self) -> bool:
        """Whether enough attempts have reached the best maximum that the rest can be skipped."""
        return self.state.agreements >= self.agreements_needed

    def offer_maximum(self, value: float) -> None:
        """Keep the present unknowns as the best, if `value`, their −2 ln L, is `MIN_GAIN` below the best.

        A value about equal to the best counts as one more of `state.agreements`, and a lower one resets them.
        """
        state = self.state
        best = state.maximum.value if state.maximum else math.inf
        if value < best + SAME_MAXIMUM:
            state.agreements = state.agreements + 1 if value > best - SAME_MAXIMUM else 0
        if value < best - MIN_GAIN:
            state.maximum = Maximum(
                shared=self.flat_shared(), local=state.nodes, value=value, precisions=state.precisions
            )

    def restore_maximum(self) -> None:
        """Put the best attempt's unknowns back."""
        if (best := self.state.maximum) is None:
            raise TrainingError(NO_SIMULATION)
        self._set_shared(best.shared)
        self.state.nodes, self.state.precisions = best.local, best.precisions

    def validation(self) -> Records:
        """Return the validation records, led by all earlier rows if those say more than the warm-up."""
        return (
            self.splits.validation(len(self.train.table.lines)) if self._remembers else super().validation()
        )

    def test(self) -> Records:
        """Return the test records, led by all earlier rows if those say more than the warm-up."""
        return self.splits.test(len(self.train.table.lines)) if self._remembers else super().test()

    @property
    def _remembers(self) -> bool:
        """Whether a record's whole past bears on its future: by its effects, or by the filter's estimate."""
        return bool(self.variability.varying or self.system.stochastic)

    def _held_out_run(self, records: Records) -> FreeRun:
        """Return the free run of `records`. One that is led by training rows starts from their fit."""
        # The pooled fit has no noise model yet.
        if self.state.maximum is None:
            return super()._held_out_run(records)
        # Only training rows make a warm-up longer than the configured one.
        guess = self._guess_starts(records, trained=records.warmup > self.config.data.warmup)
        return self.predictor.free_run(records, guess)

    def with_training_warmup(self, train: Records) -> Records:
        """Return the training records with their scored run's warm-up: all rows, if they have effects."""
        if self.variability.varying:
            return replace(train, warmup=np.diff(train.edges))
        return train if self.system.stochastic else super().with_training_warmup(train)

    def scored_run(self, split: Split) -> tuple[Records, FreeRun]:
        """Return the records of a split with their free run. Training records have their own effects."""
        if split != "train":
            return super().scored_run(split)
        train = self.train
        guess = self._guess_starts(train, trained=np.ones(len(train), bool))
        return replace(train, warmup=0 * train.warmup), self.predictor.free_run(
            self.with_training_warmup(train), guess
        )

    @cached_property
    def _final(self) -> Innovations:
        return self.innovations(self.final_records)

    def uncertainty(self) -> Uncertainty:
        """Return the covariance of the shared unknowns, as the inverse of their Fisher information.

        A model with neither effects nor process noise cannot explain correlated residuals, so they widen it.
        """
        innovations = self._final
        information = (
            linearise(innovations, self.state.nodes).information + self.prior_factors().square().diag()
        )
        if not self.system.penalised():
            information = self._with_observed_curvature(information)
        count = int((~innovations.windows.outputs.isnan()).sum())
        starts = 0 if self.system.stochastic else int(self.system.fitted_entries(innovations.windows).sum())
        unpenalised = len(self.flat_weights()) - sum(map(torch.numel, self.system.penalised()))
        freedom = max(count - starts - unpenalised, 1)
        covariance = Covariance([information_root(information)], FINITE_DIFFERENCE_CUTOFF)
        # Maximum likelihood divides by the count, and an unbiased variance by the degrees of freedom.
        root, subjects = covariance.root * (count / freedom) ** 0.5, len(innovations.windows)
        if innovations.effects:  # then the independent units are the subjects, and not the observations
            root = covariance.root * (subjects / (subjects - 1)) ** 0.5
        plain = Uncertainty(
            root, covariance.undetermined, freedom, subjects - 1 if innovations.effects else freedom
        )
        if self._remembers:
            return plain
        jacobians, prior = partial(scoring_rows, innovations, self.state.nodes), self.prior_factors().diag()
        return allow_for_correlation(
            plain, self.residuals(), self.final_records, innovations.windows, jacobians, prior
        )

    def _with_observed_curvature(self, information: Tensor) -> Tensor:
        """Raise `information` to the likelihood's measured curvature, in the directions where it is least.

        The expected information vanishes where two rates that can be swapped are about equal, although the
        data may confine both.
        """
        centre, least = self.flat_shared(), self.likelihood()
        sizes, directions = torch.linalg.eigh(information)

        def rise(move: Tensor) -> float:
            """Return the mean rise of −2 ln L at both ends of `move`."""
            total = 0.0
            for sign in (1, -1):
                self._set_shared(centre + sign * move)
                total += self.likelihood() - least
            self._set_shared(centre)
            return total / 2

        for size, direction in zip(sizes[sizes < WEAK_INFORMATION][:MAX_PROBES], directions.T, strict=False):
            far = rise(2 * PROBE * direction)
            curvature = far / (2 * PROBE) ** 2
            # Along the tangent of a curved ridge the rise is quartic, 16 times that at half the way.
            if max(size, 1) < curvature < math.inf and far < 8 * rise(PROBE * direction):
                information = information + (curvature - size) * direction.outer(direction)
        return information

    def likelihood(self) -> float:
        """Return −2 ln L of the rows that the final stage fitted."""
        return minus_2_log_likelihood(self._final, fit_locals(self._final, self.state.nodes))

    def noise_sizes(self) -> dict[str, dict[str, float]]:
        """Return `metrics["noise"]`: for each output, the standard deviation of each part of its noise."""
        sizes: dict[str, dict[str, float]] = {name: {} for name in self.system.data.outputs}
        for (output, kind), size in zip(
            self.variability.components, self.variability.log_noise.exp(), strict=True
        ):
            sizes[self.system.data.outputs[output]][kind] = float(size)
        return sizes

    def spreads(self) -> dict[str, float]:
        """Return the standard deviation of each varying parameter's effect, by name."""
        names, units = list(self.system.model.parameters), effect_units(self.system.unknowns)
        pairs = zip(self.variability.varying, self.variability.log_spread.exp().tolist(), strict=True)
        return {names[place]: spread * units[place] for place, spread in pairs}

    def individuals(self) -> pd.DataFrame:
        """Return individuals.csv: each fitted record's group, and its own value of each varying parameter."""
        records, innovations = self.final_records, self._final
        with_effects = innovations.split(innovations.coordinates(self.state.nodes))[0]
        values = self.system.unknowns(with_effects(self.system.unknowns.raw))
        first_rows = np.unique(records.point, return_index=True)[1][
            innovations.windows.points[0].cpu().numpy()
        ]
        frame = records.table.take(first_rows).frame([name for name in [self.system.data.group] if name])
        return frame.assign(**{name: values[name][:, 0].cpu().numpy() for name in self.spreads()})

    def residuals(self) -> Tensor:
        """Return [points, blocks, outputs]: each residual over its standard deviation, or NaN for none.

        Of several observations at one time, only the first is given, since these serve to show correlation
        from one time to the next.
        """
        innovations, local = self._final, self.state.nodes
        blocks, observed = torch.arange(len(local), device=local.device), innovations.windows.outputs
        residual, log_variance = innovations(blocks, innovations.coordinates(local)).unbind(1)
        scaled = (
            (residual * precision(log_variance).sqrt()).unflatten(1, observed[:, 0].shape).transpose(0, 1)
        )
        return scaled.where(~observed.isnan(), torch.nan)[:, :, 0]
