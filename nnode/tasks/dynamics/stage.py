"""One stage of multiple shooting: one attempt, at one horizon, under one penalty.

The loss is (‖residuals‖² + node prior + penalty·s²·‖network weights‖²) / observations, where s is the
attempt's `prior_scale`. Up to a factor this is −2 log-likelihood with Gaussian noise and Gaussian priors.
The optimiser sees only the weights. Under Levenberg-Marquardt the nodes are eliminated from each step, and
follow the weights to first order. Under other optimisers they are refitted every few steps.
"""

import logging
import math
from dataclasses import replace

import torch
from torch import Tensor

from nnode.config.train import OptimizerSpec, Train
from nnode.contract import Draw, Loss, Stage
from nnode.errors import ConfigError, TrainingError
from nnode.leastsq import LocalModel, StepLimit
from nnode.tasks.dynamics.initialisation import initialise_attempt
from nnode.tasks.dynamics.multistart import (
    ATTEMPT_POINTS,
    BOUNDED_ERROR,
    MIN_NOISE,
    NO_SIMULATION,
    POOR_FIT,
    ShootingFit,
)
from nnode.tasks.dynamics.residuals import FAILED
from nnode.tasks.dynamics.schedule import WARM_UP_PENALTY, Role, StagePlan
from nnode.tasks.dynamics.shooting import Shooting
from nnode.tasks.dynamics.stability import MAX_STATES, ExpansionPrior
from nnode.tasks.dynamics.state import EMPTY, NodeUpdate
from nnode.tasks.dynamics.systems.equations import EquationSystem
from nnode.tasks.dynamics.systems.statespace import Neural

log = logging.getLogger(__name__)

REFIT_NODES_EVERY = 20
"""Steps between refits of the nodes and the noise, under an optimiser that does not eliminate the nodes."""
ESTIMATE_NOISE_EVERY = 5
"""Levenberg-Marquardt steps between estimates of the noise."""
CHAOTIC_AMPLIFICATION = 100.0
"""A model that fits poorly is chaotic if its windows magnify a change of their node by more than this."""
MAX_AUTOCORRELATION_TIME = 30.0
"""Errors that persist for longer come from the model's lack of fit, which a stronger prior would add to."""
CONVERGENCE_STEPS, ZERO_LOSS = 3, 1e-16
"""The steps over which `StagePlan.tolerance` is measured, and the change of the loss that is rounding."""
MAX_LR_REDUCTION = 30.0
"""The most that the learning rate is lowered by for long windows."""
MAX_LOG_STEP = 1.0
"""The most that a step changes a bounded parameter by, on its logarithmic or logit scale. A longer step can
land where the parameter has no effect, and so no gradient to bring it back."""


def shooting_stages(fit: ShootingFit, train: Train) -> list[Stage]:
    """Return a stage for each of the fit's plans, under the final settings `train`."""
    if not fit.weights:
        message = "The equations have nothing to fit. Add model.parameters or model.networks."
        raise ConfigError(message, "model.equations")
    fit.choose_loss(train)
    return [ShootingStage(fit, plan, stops_early=train.patience > 0) for plan in fit.plans()]


class ShootingStage(Stage):
    """Carries out `plan`, and keeps all that it changes in the system and in `fit.state`.

    With `stops_early`, validation chooses among the steps of the stage too, and not only among the attempts.
    """

    def __init__(self, fit: ShootingFit, plan: StagePlan, stops_early: bool) -> None:
        self.fit, self.plan, self.system, self.stops_early = fit, plan, fit.system, stops_early
        self.name, self.share, self.final = plan.name, plan.share, plan.role is Role.FINAL
        self.records = fit.final_records if self.final else fit.train
        self.optional, self.least_squares = not self.final, fit.loss_function is None
        # An error of the field adds up along a window, so longer windows need smaller steps.
        length = min(plan.horizon, fit.longest_horizon) / fit.shortest_horizon if fit.flexible else 1.0
        self.lr_scale = (0.3 if self.final else 1.0) / min(max(length, 1.0), MAX_LR_REDUCTION)
        self._by_horizon: dict[int, Shooting] = {}

    @property
    def shooting(self) -> Shooting:
        """The windows at the horizon that has been reached, with the present prior on their nodes."""
        if (horizon := self.fit.state.attempt.horizon) not in self._by_horizon:
            points = self.fit.final_points if self.final else ATTEMPT_POINTS
            self._by_horizon = {horizon: self.fit.shooting(self.records, horizon, points)}
        return replace(self._by_horizon[horizon], node_prior=self.fit.node_prior)

    @property
    def _skipped(self) -> bool:
        return self.plan.attempt > 0 and self.fit.attempts_agree

    def optimizers(self, chain: list[OptimizerSpec]) -> list[OptimizerSpec]:
        used = chain[:1] if self.plan.role is Role.INTERMEDIATE else chain
        return [entry.scaled(self.lr_scale) for entry in used]

    def parameters(self) -> list[Tensor]:
        return self.fit.weights

    def begin(self) -> None:
        """Set the weights that the stage starts from, cut its windows and fit their nodes."""
        fit, plan, state = self.fit, self.plan, self.fit.state
        if self._skipped:
            return
        state.recent_losses = EMPTY
        if not state.attempt.horizon:
            fit.fit_baseline()
            if isinstance(self.system, EquationSystem):
                self.system.calibrate(fit.train)
        if plan.initialises:
            initialise_attempt(fit, plan)
            self._set_horizon(plan.horizon)
            # Later stages keep the estimate that they inherit. Their longer windows begin with errors that a
            # few steps remove, and a prior to match those would shrink the network to nothing.
            self._estimate_noise()
            return
        if plan.refits_best:
            fit.restore_best()
        if self.final:
            fit.keep_validation_run()
        elif plan.role is Role.HELD_INPUTS:
            self.system.holds.fill_(True)
        self._lengthen_windows()

    def _lengthen_windows(self) -> None:
        """Go to the planned horizon, unless the model is chaotic."""
        attempt = self.fit.state.attempt
        reached = attempt.horizon
        if self.plan.refits_best:
            self._set_horizon(reached if attempt.chaotic else self.plan.horizon)
        else:
            self._set_horizon(self.plan.horizon)
            attempt.chaotic = (
                self._error() > POOR_FIT
                and self.shooting.amplification(self.fit.state.nodes) > CHAOTIC_AMPLIFICATION
            )
            if attempt.chaotic:
                self._set_horizon(reached)

    def _set_horizon(self, horizon: int) -> None:
        """Cut new windows, and fit their nodes."""
        self.fit.state.attempt.horizon = horizon
        shooting = self.shooting
        self.fit.state.nodes = shooting.fit_nodes(self.fit.guess_nodes(self.records, shooting.windows), 5)

    def _error(self) -> float:
        """Return the summed squared residuals over the degrees of freedom that the nodes leave."""
        return self.shooting.variance(self.fit.state.nodes)

    def _estimate_noise(self) -> None:
        """Set the system's `noise`, and the scale of the prior on the weights, from the present residuals.

        Errors that are correlated from row to row are less evidence than independent ones, so the prior is
        stronger by their autocorrelation time.
        """
        shooting, nodes, attempt = self.shooting, self.fit.state.nodes, self.fit.state.attempt
        noise = min(max(shooting.variance(nodes, with_failures=False) ** 0.5, MIN_NOISE), 1)
        self.system.noise.fill_(noise)
        attempt.prior_scale = (
            noise * min(shooting.autocorrelation_time(nodes), MAX_AUTOCORRELATION_TIME) ** 0.5
        )

    def _current_nodes(self) -> Tensor:
        """Return the nodes, moved to follow the weights if a Levenberg-Marquardt step is under way."""
        nodes, update = self.fit.state.nodes, self.fit.state.node_update
        return nodes + update.sensitivity @ (self.fit.flat_weights() - update.weights) if update else nodes

    @torch.no_grad()
    def batch(self, draw: Draw) -> Tensor | None:
        """Update the nodes and the noise. Return indices of windows, or None for all."""
        state = self.fit.state
        # At a minimum Levenberg-Marquardt stops asking for Jacobians, and so leaves no update. Its losses
        # are still recorded, or the stage would never be seen to converge.
        if state.node_update or (draw.second_order and len(state.recent_losses)):
            if update := state.node_update:
                state.nodes = self.shooting.try_node_step(self._current_nodes(), update.step)[0]
            state.node_update = None
            if draw.step % ESTIMATE_NOISE_EVERY == 0 and self.fit.flexible:
                self._estimate_noise()
            earlier = state.recent_losses[-CONVERGENCE_STEPS:].to(state.nodes)
            state.recent_losses = torch.cat([earlier, self.loss(None).total[None]])
        elif draw.step and draw.step % REFIT_NODES_EVERY == 0:
            state.nodes = self.shooting.fit_nodes(state.nodes, 1)
            self._estimate_noise()
        return None if draw.second_order else draw.rows(len(state.nodes)).to(state.nodes.device)

    def converged(self, validation_loss: float = math.inf) -> bool:
        """Return whether Levenberg-Marquardt has stopped lowering the loss, or the attempt is not needed."""
        losses = self.fit.state.recent_losses
        if self._skipped:
            return True
        if len(losses) <= CONVERGENCE_STEPS:
            return False
        # While the damping is being lowered, steps are small but growing.
        falls = losses.diff().abs()
        slowing = falls[-1] <= falls[-2] + ZERO_LOSS
        return bool(slowing and falls.sum() <= self.plan.tolerance * losses[-1] + ZERO_LOSS)

    @property
    def _penalty(self) -> float:
        best = self.fit.state.best
        return best.penalty if best and self.plan.refits_best else self.plan.penalty

    def _prior_factors(self) -> Tensor:
        """Return [weights]: the factor that makes each weight a residual of its prior, or 0 for none."""
        penalty = self._penalty * (WARM_UP_PENALTY if self.plan.warms_up else 1)
        return penalty**0.5 * self.fit.state.attempt.prior_scale * self.fit.prior_strengths()

    def _expansion_prior(self) -> ExpansionPrior | None:
        """Return the prior against instability, if the model is a penalised black box with few states."""
        system, attempt, shooting = self.system, self.fit.state.attempt, self.shooting
        if not (isinstance(system, Neural) and system.size <= MAX_STATES and self._penalty):
            return None
        states = attempt.row_states[self.records.file_rows(shooting.windows.points)]
        scale = attempt.prior_scale * (self._penalty / shooting.count) ** 0.5
        return ExpansionPrior.along(system, shooting.windows, states, scale)

    def loss(self, batch: Tensor | None) -> Loss:
        """Return the loss on the windows with the indices `batch`, or on all for None."""
        whole, nodes = self.shooting, self._current_nodes()
        shooting, nodes = (whole, nodes) if batch is None else (whole.take(batch), nodes[batch])
        prior = self._prior_factors() * self.fit.flat_weights() / whole.count**0.5
        if expansion := self._expansion_prior():
            prior = torch.cat([prior, expansion.residuals()])
        if self.fit.loss_function:
            error = self.fit.apply_loss_function(shooting.simulate(nodes).outputs, shooting.windows.outputs)
            return Loss(error + prior.square().sum(), count=shooting.count)
        residuals = torch.cat([shooting.residuals(nodes).flatten() / shooting.count**0.5, prior])
        return Loss(residuals.square().sum(), residuals=residuals, count=shooting.count)

    @torch.no_grad()
    def jacobian(self, batch: Tensor | None) -> LocalModel:
        """Linearise the loss with the nodes eliminated, and note in the state how they follow the weights."""
        if self.converged():
            return
        fit, system, shooting, steps, sensitivities = self.fit, self.system, self.shooting, [], []
        scale, factors, weights = shooting.count**-0.5, self._prior_factors(), fit.flat_weights()
        for block in shooting.linearise(fit.state.nodes, fit.weights):
            reduced = block.eliminate()
            steps.append(reduced.step)
            sensitivities.append(reduced.sensitivity)
            yield reduced.residuals * scale, reduced.jacobian.mul_(scale)
        fit.state.node_update = NodeUpdate(
            weights=weights, sensitivity=torch.cat(sensitivities), step=torch.cat(steps)
        )
        yield factors * weights * scale, factors.diag() * scale
        if expansion := self._expansion_prior():
            yield expansion.linearise(fit.weights)
        if isinstance(system, EquationSystem):
            # The named parameters come first among the weights, before any network's.
            limits = [MAX_LOG_STEP if bounded else math.inf for bounded in system.unknowns.bounded]
            yield StepLimit(system.constant(limits + [math.inf] * (len(weights) - len(limits))))

    def validate(self) -> dict[str, float]:
        """Return the error of the validation run, in the stages of a flexible model that may be kept."""
        fit = self.fit
        held_out = fit.has_validation and self.records is fit.train
        if not (held_out and fit.flexible) or self.plan.role is Role.INTERMEDIATE:
            return {}
        return {"loss" if self.stops_early else "free_run": fit.validation_error()}

    def end(self) -> None:
        """Refit the nodes and the noise, keep the states for the next stage, and offer a candidate."""
        if self._skipped:
            return
        fit, state, shooting = self.fit, self.fit.state, self.shooting
        # The trainer may have gone back to earlier weights, so the nodes follow only where that helps.
        moved = shooting.try_node_step(state.nodes, self._current_nodes() - state.nodes)[0]
        # Simulations that blow up are slow, and no node rescues them.
        iterations = 5 if shooting.variance(moved) < BOUNDED_ERROR else 0
        state.nodes, state.node_update = shooting.fit_nodes(moved, iterations), None
        self._estimate_noise()
        fit.keep_states(self.records, shooting, state.nodes)
        if self.final:
            self._report()
        elif self.plan.role is not Role.INTERMEDIATE:
            fit.offer_candidate(self._penalty, self._error(), restarted=self.plan.attempt > 0)
        self._by_horizon = {}

    def _report(self) -> None:
        """Refuse a final model that fails on most observations, and say what the fit found."""
        shooting, state = self.shooting, self.fit.state
        if (shooting.residuals(state.nodes) >= FAILED).sum() * 2 > shooting.count:
            raise TrainingError(NO_SIMULATION)
        if any(plan.role is Role.HELD_INPUTS for plan in self.fit.plans()):
            way = "held from row to row" if self.system.holds else "interpolated linearly between rows"
            log.info(f"The inputs fit best when {way}.")
        if state.attempt.chaotic:
            log.warning(
                f"The fitted system magnifies small differences, as a chaotic one does, so training "
                f"stopped at windows of {state.attempt.horizon} rows. If the real system is not chaotic, an "
                "input or a dose may be missing from the config."
            )
