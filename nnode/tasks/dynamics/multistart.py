"""A fit by multiple shooting from several starts: its windows, the choice of an attempt, and its scores.

An *attempt* is a fit from one first guess of the weights, and a finished one is a *candidate*. A window's
*node* is its fitted initial state, and the *horizon* is its length in observed points. A *black box* is a
model without the user's equations. A *free run* simulates a whole record from a state fitted to its warm-up.
"""

from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.errors import TrainingError
from nnode.tasks.dynamics.fit import Fit, Split
from nnode.tasks.dynamics.free_run import FreeRun, free_run, free_run_error
from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.residuals import LEAST_SQUARES
from nnode.tasks.dynamics.schedule import StagePlan, growing_horizons, schedule
from nnode.tasks.dynamics.shooting import Shooting
from nnode.tasks.dynamics.simulation import simulate
from nnode.tasks.dynamics.state import Candidate
from nnode.tasks.dynamics.systems.base import shared
from nnode.tasks.dynamics.systems.equations import EquationSystem
from nnode.tasks.dynamics.systems.statespace import Neural
from nnode.tasks.dynamics.uncertainty import Uncertainty, least_squares_uncertainty
from nnode.tasks.dynamics.windows import Windows

EQUATION_HORIZON, NETWORK_HORIZON = 2048, 1024
"""The default `model.horizon`. A window is simulated point by point, so its length bounds a step's speed."""
ATTEMPT_POINTS, FINAL_POINTS = 4096, 65_536
"""The most points that a stage of an attempt fits, and that the final stage does."""
MAX_LM_WEIGHTS = 1000
"""Beyond this the default optimiser is Adam, since JᵀJ costs the square of the weights for each residual."""
LM_STEPS, ADAM_STEPS = 12, 150
"""The default steps for each unit of a stage's share."""
TRACKING_ERROR, BOUNDED_ERROR = 0.25, 5.0
"""Mean squared residuals of a free run. Below the first, it tracks the data. Up to the second, it has lost
their phase but keeps their size, as a right model of a chaotic system does: such a run scores about 2."""
MIN_IMPROVEMENT = 0.999
"""A candidate must beat the best by this factor. Of equal fits, that from the user's own guess then stays."""
SAME_NETWORK_FIT = 0.05
"""Attempts of a flexible model agree if their errors differ by less than this part."""
SAME_PARAMETERS = 0.01
"""Attempts of plain equations also agree if no parameter differs by this part. On long windows of a
sensitive system their errors may still differ, since the nodes converge slowly."""
RESTARTS_PER_AGREEMENT = 3
"""So raising `model.restarts` makes the search longer even where the first attempts agree."""
POOR_FIT = 0.05
"""A mean squared residual above which the model does not follow its windows."""
MIN_NOISE = 1e-5
"""A residual that counts as none. It keeps the priors from vanishing on data without noise."""
NO_SIMULATION = (
    "No attempt could simulate the training records: the solution blows up, is not a number, or "
    "needs too many steps. Check the formulas and first guesses, or try model.solver.method: stiff."
)


class ShootingFit(Fit):
    """The fit of any model without an encoder. Its stages are in `plans`, and all they change in `state`."""

    @cached_property
    def weights(self) -> list[Tensor]:
        """The parameters that the optimiser sees. The nodes are not among them."""
        return [parameter for parameter in self.system.parameters() if parameter.numel()]

    def flat_weights(self) -> Tensor:
        """Return `weights` as one vector."""
        return torch.cat([weight.flatten() for weight in self.weights])

    def prior_strengths(self) -> Tensor:
        """Return the system's `prior_strength` of each entry of `flat_weights`."""
        strength = self.system.prior_strength
        return torch.cat([one.new_full((one.numel(),), strength(one)) for one in self.weights])

    @cached_property
    def final_records(self) -> Records:
        """The records of the final stage: with `data.refit`, the validation rows join the training rows."""
        if not (self.config.data.refit and self.has_validation):
            return self.train
        joined = self.splits.before_test()
        return self.splits.records(joined) if len(joined) > len(self.splits.parts.train) else self.train

    @property
    def mechanistic(self) -> bool:
        """Whether the model is the user's equations, whose states have a meaning."""
        return isinstance(self.system, EquationSystem)

    @property
    def flexible(self) -> bool:
        """Whether the model can overfit, so that validation must choose among the attempts."""
        return bool(self.system.penalised()) or not self.mechanistic

    @property
    def node_prior(self) -> float:
        """The weight of the prior that draws each node's hidden states towards the typical start.

        It is 0 for equations. A black box needs it, since nothing else fixes the scale of its hidden states.
        """
        return 0.0 if self.mechanistic else float(self.system.noise)

    @property
    def horizon_limit(self) -> int:
        """The horizon of the final stage."""
        default = max(EQUATION_HORIZON if self.mechanistic else NETWORK_HORIZON, 4 * self.shortest_horizon)
        return self.config.model.horizon or default

    @property
    def final_points(self) -> int:
        """The most points of the final stage. A network's Jacobian is costly, and gains little from more."""
        return FINAL_POINTS // 2 if self.flexible else FINAL_POINTS

    @property
    def agreements_needed(self) -> int:
        """How many attempts from other guesses must find the best fit again before the rest are skipped."""
        return max(self.config.model.restarts // RESTARTS_PER_AGREEMENT, 1)

    @property
    def attempts_agree(self) -> bool:
        """Whether to skip further attempts. A poor fit may be a common local minimum, so it needs more."""
        best = self.state.best
        return best is not None and self.state.agreements >= self.agreements_needed + (best.error > POOR_FIT)

    def plans(self) -> list[StagePlan]:
        """Return the schedule, which depends on the settings and the data alone."""
        model, system, shortest = self.config.model, self.system, self.shortest_horizon
        limit = self.horizon_limit
        return schedule(
            growing_horizons(shortest, min(limit, self.longest_horizon)),
            limit,
            restarts=model.restarts,
            penalty=model.penalty,
            flexible=self.flexible,
            penalised=bool(system.penalised()),
            fully_observed=system.fully_observed,
            tries_held_inputs=self.config.data.interpolation == "fit" and not system.discrete,
            start_is_known=system.start_is_known,
            tries_polynomial_alone=isinstance(system, Neural) and system.tries_polynomial_alone,
        )

    def defaults(self) -> dict[str, Any]:
        """Return the `train.*` defaults: Levenberg-Marquardt for a small least-squares fit, or else Adam."""
        given, shares = self.config.train, sum(plan.share for plan in self.plans())
        second_order = all(entry.second_order for entry in given.chain)
        if not given.given("optimizer"):
            small = sum(map(torch.numel, self.weights)) <= MAX_LM_WEIGHTS
            second_order = small and given.loss in (None, *LEAST_SQUARES)
        defaults = {"loss": "nmse", "clip": 1.0, "lr": 5e-3 if self.flexible else 5e-2, "batch_size": 128}
        if second_order:
            return defaults | {"optimizer": "lm", "validate_every": 10, "steps": round(LM_STEPS * shares)}
        return defaults | {"optimizer": "adam", "steps": round(ADAM_STEPS * shares)}

    def shooting(self, records: Records, horizon: int, max_points: int = ATTEMPT_POINTS) -> Shooting:
        """Return the least-squares problem on windows of `records`, with no prior on the nodes."""
        return Shooting.covering(self.system, records, self.error_model, horizon, max_points)

    def guess_nodes(self, records: Records, windows: Windows) -> Tensor:
        """Return [windows, states]: the attempt's latest estimates of the state where the windows start."""
        return self.state.attempt.row_states[records.file_rows(windows.points[0])]

    def keep_states(self, records: Records, shooting: Shooting, nodes: Tensor) -> None:
        """Simulate the windows, and keep their states for `guess_nodes`.

        The system of `shooting` may be a smaller one, whose states are the first of the fitted system's.
        """
        system, points, row_states = shooting.system, shooting.windows.points, self.state.attempt.row_states
        # The windows may be decimated, so they are cut again with every point.
        windows = Windows.cut(records, points[0].cpu().numpy(), points[-1].cpu().numpy() + 1, nodes)
        states = simulate(system, windows, nodes).states
        if system.data.impulses:
            states = states - system.jump(shared, windows.doses)
        alive = ~states[..., 0].isnan()
        row_states[records.file_rows(windows.points[alive]), : system.size] = states[alive].to(row_states)

    def offer_candidate(self, penalty: float, training_error: float, restarted: bool) -> None:
        """Store the current attempt in `state.best` if it beats that, and update `state.agreements`.

        Args:
            penalty: The penalty that the attempt was fitted under.
            training_error: Its error on the training windows. A flexible model is judged by
                `validation_error` instead, if there are validation records.
            restarted: Whether it began from another guess than the first. Only then does it count as an
                agreement if it matches the best.
        """
        state, system = self.state, self.system
        # The error in a chaotic attempt's short windows ranks behind any good fit of the long ones.
        error = training_error + POOR_FIT * state.attempt.chaotic
        if self.flexible and self.has_validation:
            error = self.validation_error()
        elif not self.mechanistic:
            # A black box may follow the data from its fitted nodes alone, and run away from a measured start.
            records = super().with_training_warmup(self.train)
            run = free_run(system, self.error_model, records)
            error += BOUNDED_ERROR * (free_run_error(self.error_model, records, run) > BOUNDED_ERROR)
        least = state.best.error if state.best else np.inf
        tolerance = SAME_NETWORK_FIT if self.flexible else 1 - MIN_IMPROVEMENT
        same = abs(error - least) <= tolerance * min(error, least) + MIN_NOISE**2
        if state.best and not self.flexible:
            same |= bool((self.flat_weights() - state.best.weights).abs().max() < SAME_PARAMETERS)
        if same:
            state.agreements += restarted
        elif error < least:
            state.agreements = 0
        # A weaker penalty lowers the training error by fitting noise, so a small gain in that is no gain.
        if error < (MIN_IMPROVEMENT if self.has_validation else 1 - tolerance) * least:
            state.best = Candidate(
                attempt=deepcopy(state.attempt),
                weights=self.flat_weights(),
                noise=float(system.noise),
                holds=bool(system.holds),
                penalty=penalty,
                error=error,
            )

    def restore_best(self) -> None:
        """Put the best candidate back into the system, and make it the current attempt."""
        if (best := self.state.best) is None:
            raise TrainingError(NO_SIMULATION)
        parts = best.weights.split([weight.numel() for weight in self.weights])
        for weight, values in zip(self.weights, parts, strict=True):
            weight.copy_(values.view_as(weight))
        self.system.noise.fill_(best.noise)
        self.system.holds.fill_(best.holds)
        self.state.attempt = deepcopy(best.attempt)

    def validation(self) -> Records:
        """Return the validation records, led by enough training rows to determine their hidden states."""
        attempt, lead = self.state.attempt, max(self.config.data.warmup, 2 * self.shortest_horizon)
        if self.mechanistic:
            lead = attempt.horizon if attempt.chaotic else self.horizon_limit
        return self.splits.validation(lead)

    def validation_error(self) -> float:
        """Return the mean squared residual of the free run over the validation records.

        Even a right model of a chaotic system drifts out of phase with the data. So if the attempt is chaotic
        and that error lies between `TRACKING_ERROR` and `BOUNDED_ERROR`, return instead `TRACKING_ERROR` plus
        the residual variance on windows of its horizon, each from a fitted node.
        """
        records, attempt = self.validation(), self.state.attempt
        error = free_run_error(self.error_model, records, self._held_out_run(records))
        if not attempt.chaotic or not TRACKING_ERROR < error < BOUNDED_ERROR:
            return error
        shooting = replace(self.shooting(records, attempt.horizon), node_prior=self.node_prior)
        return TRACKING_ERROR + shooting.variance(shooting.fit_nodes(shooting.observed_nodes(), 10))

    def keep_validation_run(self) -> None:
        """Keep the free run over the validation records, if the final stage is about to fit them."""
        if self.final_records is not self.train:
            run = self._held_out_run(self.validation())
            self.state.validation_outputs, self.state.validation_states = map(torch.from_numpy, run)

    def test(self) -> Records:
        """Return the test records, with their warm-up extended by earlier rows where hidden states need that.

        They do if the warm-up has fewer than two values for each state, or if `initial` formulas are used.
        """
        system, data, attempt = self.system, self.config.data, self.state.attempt
        has_formulas = isinstance(system, EquationSystem) and bool(system.formulas.initialised)
        warmup_suffices = not has_formulas and data.warmup * len(data.outputs) >= 2 * system.size
        if system.fully_observed or warmup_suffices or not attempt.horizon:
            return self.splits.test()
        if has_formulas and not attempt.chaotic:
            # Back to the record's first row, where the `initial` formulas hold.
            return self.splits.test(lead=len(self.train.table.lines))
        return self.splits.test(lead=attempt.horizon if self.mechanistic else 2 * self.shortest_horizon)

    def _guess_starts(self, records: Records, trained: np.ndarray) -> Tensor:
        """Return [records, states]: the fitted state where a first row is `trained`, else its outputs."""
        first = records.edges[:-1]
        guess = self.system.states_from(self.system.constant(records.mean_outputs[first]))
        guess[trained] = self.state.attempt.row_states[records.rows[first][trained]]
        return guess

    def _held_out_run(self, records: Records) -> FreeRun:
        """Return the free run of `records`. One that is led by training rows starts from their fit."""
        guess = self._guess_starts(records, trained=records.warmup > self.config.data.warmup)
        return free_run(self.system, self.error_model, records, guess)

    def with_training_warmup(self, train: Records) -> Records:
        """Return training records whose warm-up is their first window, unless formulas give their start."""
        if self.system.start_is_known:
            return super().with_training_warmup(train)
        return replace(train, warmup=np.minimum(self.state.attempt.horizon, np.diff(train.edges)))

    def scored_run(self, split: Split) -> tuple[Records, FreeRun]:
        """Return the records of a split with their free run. Training records are scored on every point."""
        state, train = self.state, self.train
        if split == "train":
            guess = self._guess_starts(train, trained=np.ones(len(train), bool))
            records = self.with_training_warmup(train)
            run = free_run(self.system, self.error_model, records, guess, self.node_prior)
            return replace(train, warmup=0 * train.warmup), run
        records = self.test() if split == "test" else self.validation()
        if split == "validation" and len(state.validation_outputs):
            return records, FreeRun(
                state.validation_outputs.cpu().numpy(), state.validation_states.cpu().numpy()
            )
        return records, self._held_out_run(records)

    @cached_property
    def _final_fit(self) -> tuple[Shooting, Tensor]:
        """The final stage's problem and its nodes. It is for use once training has ended."""
        shooting = self.shooting(self.final_records, self.state.attempt.horizon, self.final_points)
        shooting = replace(shooting, node_prior=self.node_prior)
        return shooting, self.state.nodes

    def residuals(self) -> Tensor:
        """Return [points, windows, outputs]: the final stage's residuals, NaN where there is none."""
        shooting, nodes = self._final_fit
        return shooting.errors(nodes)

    def uncertainty(self) -> Uncertainty | None:
        """Return the covariance of the trained weights, or None for a black box that has too many."""
        best, strengths = self.state.best, self.prior_strengths()
        if best is None or (not self.mechanistic and len(strengths) > MAX_LM_WEIGHTS):
            return None
        # A black box's weights act on standardised values, so those without a penalty are of size 1 too.
        prior = (best.penalty**0.5 * strengths).where(strengths > 0, float(not self.mechanistic))
        prior *= self.state.attempt.prior_scale
        return least_squares_uncertainty(
            *self._final_fit, self.final_records, self.weights, prior, self.mechanistic
        )
