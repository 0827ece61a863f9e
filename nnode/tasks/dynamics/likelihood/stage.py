"""One maximisation of the likelihood. The loss is −2 ln L, with any prior on networks, per observation.

Under `lm` it takes damped steps of Fisher's scoring. The locals are refitted for every value of the loss.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from nnode.config.train import Train
from nnode.contract import Draw, Loss, Stage
from nnode.errors import ConfigError, TrainingError
from nnode.leastsq import LocalModel, Quadratic, StepLimit, occam_penalty
from nnode.tasks.dynamics.likelihood.conditional import (
    QUADRATIC_REGION,
    Conditional,
    bfgs_update,
    fit_locals,
    solve,
)
from nnode.tasks.dynamics.likelihood.fit import ATTEMPT_SHARE, LikelihoodFit
from nnode.tasks.dynamics.likelihood.innovations import Innovations
from nnode.tasks.dynamics.likelihood.marginal import (
    Linearisation,
    information_root,
    linearise,
    minus_2_log_likelihood,
)
from nnode.tasks.dynamics.multistart import NO_SIMULATION
from nnode.tasks.dynamics.residuals import LEAST_SQUARES
from nnode.tasks.dynamics.stage import MAX_LOG_STEP, ShootingStage
from nnode.tasks.dynamics.state import EMPTY, NodeUpdate

STALLED_STEPS = 4
"""A stage has also converged if so many steps together have gained less than its tolerance."""
LEVELLING_DISCOUNT = 10.0
"""A gain from a value that tends to 0 or infinity counts so much less. It hardly changes the other estimates,
and a rate that tends to infinity makes every solve slower."""
INITIAL_DAMPING = 1e-6
"""The step limit guards the first steps, and the usual damping would hold weakly determined unknowns back."""
SECANTS = 6
"""The steps whose gradients correct the curvature."""


def likelihood_stages(fit: LikelihoodFit, train: Train) -> list[Stage]:
    """Return the stages of the pooled least-squares fit, if it has any, and then those of the likelihood."""
    if train.loss not in LEAST_SQUARES:
        message = "train.loss does not apply to a fit by likelihood. Choose the noise under model.noise."
        raise ConfigError(message, "train.loss")
    pooled = [ShootingStage(fit, plan, stops_early=False) for plan in fit.plans()]
    return [*pooled, *(LikelihoodStage(fit, attempt) for attempt in [*range(fit.attempts), None])]


class LikelihoodStage(Stage):
    """The attempt with the number `attempt`, from 0, or for None the final fit from the best of them."""

    least_squares = True

    def __init__(self, fit: LikelihoodFit, attempt: int | None) -> None:
        self.fit, self.attempt, self.final = fit, attempt, attempt is None
        self.name = "final fit" if attempt is None else f"likelihood, attempt {attempt + 1}"
        self.share, self.optional = ATTEMPT_SHARE, not self.final
        self._solved: list[tuple[Tensor, Conditional]] = []
        self._linearised: tuple[Tensor, Linearisation] | None = None

    @cached_property
    def innovations(self) -> Innovations:
        """The model on the stage's records."""
        return self.fit.innovations(self.fit.final_records if self.final else self.fit.train)

    @property
    def _skipped(self) -> bool:
        return bool(self.attempt) and self.fit.maxima_agree

    def parameters(self) -> list[Tensor]:
        return self.fit.shared

    def begin(self) -> None:
        """Set the unknowns that the stage starts from."""
        fit, state = self.fit, self.fit.state
        if self._skipped:
            return
        if self.attempt is None:
            fit.restore_maximum()
            fit.keep_validation_run()
        else:
            fit.initialise(self.attempt)
        if self.attempt is not None or fit.final_records is not fit.train:
            state.nodes = fit.first_locals(fit.final_records if self.final else fit.train, self.innovations)
        state.recent_losses, state.secants, state.node_update = EMPTY, EMPTY, None
        state.promise = math.inf

    def _conditional(self) -> Conditional:
        """Return the most likely locals at the present unknowns. Those of the current step are remembered."""
        unknowns, state = self.fit.flat_shared().detach(), self.fit.state
        for known, conditional in self._solved:
            if torch.equal(known, unknowns):
                return conditional
        guess, update = state.nodes, state.node_update
        if update:
            # The prediction is linear, so it is trusted no further than a step of the unknowns may go.
            guess = guess + (update.sensitivity @ (unknowns - update.weights)).clamp(
                -MAX_LOG_STEP, MAX_LOG_STEP
            )
        self._solved.append((unknowns, fit_locals(self.innovations, guess)))
        return self._solved[-1][1]

    def _value(self) -> float:
        """Return −2 ln L plus the penalty on the networks."""
        penalty = float((self.fit.prior_factors() * self.fit.flat_shared().detach()).square().sum())
        return minus_2_log_likelihood(self.innovations, self._conditional()) + penalty

    def _linearise(self) -> tuple[Tensor, Linearisation]:
        """Return the gradient of `_value`, and the linearisation of the likelihood."""
        unknowns = self.fit.flat_shared().detach()
        if not (self._linearised and torch.equal(self._linearised[0], unknowns)):
            self._linearised = unknowns, linearise(self.innovations, self._conditional().local)
        near = self._linearised[1]
        return near.gradient.sum(0) + 2 * self.fit.prior_factors().square() * unknowns, near

    @cached_property
    def _count(self) -> int:
        return int((~self.innovations.windows.outputs.isnan()).sum())

    @torch.no_grad()
    def batch(self, draw: Draw) -> None:
        """Keep the locals that the last step led to, as the first guess for this one."""
        state, conditional = self.fit.state, self._conditional()
        state.nodes, state.node_update = conditional.local, None
        self._solved, self._linearised = [(self.fit.flat_shared().detach(), conditional)], None
        if self.fit.adapts_prior and (before := self._value()) < math.inf:
            self.fit.adapt_prior(self._linearise()[1].information)
            # Earlier values are shifted with the new prior, so that they still show what the steps gained.
            state.recent_losses = state.recent_losses + (self._value() - before)
        if draw.second_order:
            losses = state.recent_losses[-STALLED_STEPS:].to(state.nodes)
            state.recent_losses = torch.cat([losses, losses.new_tensor([self._value()])])

    def converged(self, validation_loss: float = math.inf) -> bool:
        """Return whether little is left to gain or is being gained, or the attempt is not needed."""
        state, tolerance = self.fit.state, self.fit.tolerances[self.final]
        losses = state.recent_losses
        stalled = len(losses) > STALLED_STEPS and not losses[0] - losses[-1] >= tolerance
        return self._skipped or stalled or state.promise < tolerance

    def loss(self, batch: None) -> Loss:
        """Return the loss. For an optimiser that asks autograd, it carries the gradient of `linearise`."""
        unknowns = self.fit.flat_shared()
        total = unknowns.new_tensor(self._value())
        if torch.is_grad_enabled() and total.isfinite():
            total = total + self._linearise()[0] @ (unknowns - unknowns.detach())
        return Loss(total / self._count)

    @torch.no_grad()
    def jacobian(self, batch: None) -> LocalModel:
        """Yield the gradient and the expected curvature, and note how the locals follow the unknowns."""
        if self.converged():
            return
        fit, (gradient, near) = self.fit, self._linearise()
        fit.state.node_update = NodeUpdate(
            weights=fit.flat_shared(), sensitivity=near.sensitivity, step=torch.zeros_like(fit.state.nodes)
        )
        # In the logarithm of a value that tends to 0 or infinity, the loss levels off exponentially. Its
        # curvature there equals its gradient, while Fisher's vanishes faster and would ask for a huge step.
        levelling = gradient.abs() / 2 * fit.logarithmic()
        expected = near.information + (fit.prior_factors().square() + levelling).diag()
        root = information_root(self._with_secants(expected, gradient / 2))
        discounted = root.T @ root + LEVELLING_DISCOUNT * levelling.diag()
        fit.state.promise = float(gradient @ solve(discounted[None], gradient[None, :, None])[0, :, 0]) / 4
        yield Quadratic(gradient / self._count, root * (2 / self._count) ** 0.5)
        yield StepLimit(torch.where(fit.logarithmic(), MAX_LOG_STEP, math.inf).to(gradient), INITIAL_DAMPING)

    def _with_secants(self, curvature: Tensor, gradient: Tensor) -> Tensor:
        """Correct the expected `curvature` by how the gradient changed in recent steps, if they were small.

        Where two rates can be swapped, the expected curvature vanishes and the true one does not. Scoring
        alone would overshoot there, and crawl.
        """
        state = self.fit.state
        if self.fit.adapts_prior:
            return curvature  # The gradients of different steps belong to different priors.
        now, losses = torch.stack([self.fit.flat_shared(), gradient])[None], state.recent_losses
        is_close = len(state.secants) and len(losses) > 1 and losses[-2] - losses[-1] < QUADRATIC_REGION
        state.secants = torch.cat([state.secants[-SECANTS:], now]) if is_close else now
        for step, change in state.secants.diff(dim=0):
            if step @ change > 0:
                curvature = bfgs_update(curvature, step, change)
        return curvature

    def end(self) -> None:
        """Offer an attempt as the best one. Refuse a final fit that has no likelihood."""
        if self._skipped:
            return
        state, value = self.fit.state, self._value()
        if self.fit.adapts_prior and value < math.inf and not self.final:
            # Attempts end with different priors, so only their evidence compares.
            value += occam_penalty(self._linearise()[1].information, self.fit.prior_factors().square())
        state.nodes, state.node_update, self._solved = self._conditional().local, None, []
        if not self.final:
            self.fit.offer_maximum(value)
        elif value == math.inf:
            raise TrainingError(NO_SIMULATION)
