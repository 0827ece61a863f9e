"""The fit of a Neural SDE by maximum likelihood, with a Gaussian prior on its networks."""

from copy import deepcopy
from functools import cached_property

import torch
from torch import Tensor

from nnode.leastsq import update_precisions
from nnode.tasks.dynamics.baseline import regress
from nnode.tasks.dynamics.likelihood.conditional import fit_locals
from nnode.tasks.dynamics.likelihood.fit import LikelihoodFit
from nnode.tasks.dynamics.likelihood.innovations import Innovations
from nnode.tasks.dynamics.likelihood.marginal import minus_2_log_likelihood
from nnode.tasks.dynamics.multistart import FINAL_POINTS
from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.systems.stochastic import StochasticNeural
from nnode.tasks.dynamics.windows import Windows

FIRST_PRECISION = 0.3
"""That of each prior before it adapts. A larger one shrinks a new network to zero before it has lowered the
loss."""


class NeuralSDEFit(LikelihoodFit):
    """Starts each attempt from a linear drift and a constant diffusion. Arguments are as for the base."""

    system: StochasticNeural  # type: ignore[assignment]
    tolerances = (0.5, 2.0)
    """One weight that fits only noise gains about 1."""

    def logarithmic(self) -> Tensor:
        """Return a mask [shared] of the unknowns that are logarithms."""
        return self.mask([self.system.log_diffusion, self.variability.log_noise])

    @cached_property
    def _groups(self) -> Tensor:
        """[parts, shared]: 1 for the weights of each nonlinear part, which has a prior of its own."""
        parts = self.system.network, self.system.modulation, self.system.polynomial
        return torch.stack([self.mask(list(part.parameters())) for part in parts if part]).double()

    def prior_factors(self) -> Tensor:
        """Return [shared]: the factor that makes each penalised weight a residual of its prior, else 0."""
        return (self.state.precisions.to(self._groups) @ self._groups).sqrt()

    @property
    def adapts_prior(self) -> bool:
        """Whether the data choose the priors. No fixed one suits both a linear and a nonlinear system."""
        return self.config.model.penalty is None

    @property
    def attempts(self) -> int:
        """The most attempts. If the data choose the priors, one without networks comes first.

        A network that fits noise can hold its prior at a local maximum of the evidence, so the model without
        it is fitted separately.
        """
        return super().attempts + self.adapts_prior

    def adapt_prior(self, information: Tensor) -> None:
        """Move each part's prior towards the greatest evidence, given the data's `information`."""
        precisions = self.state.precisions.to(information)
        self.state.precisions = update_precisions(information, self.flat_shared(), self._groups, precisions)

    def innovations(self, records: Records) -> Innovations:
        """Return the model on windows of `records`. Their length bounds the memory of the derivatives."""
        windows = Windows.cover(records, self.horizon_limit, FINAL_POINTS, self.system.centre)
        return Innovations(self.system, self.variability, windows)

    def first_guess(self, attempt: int) -> None:
        """Set the linear weights from a regression, and draw new networks or, in attempt 0, remove them.

        The linear baseline is no start, since it is fitted by free runs, which process noise defeats.
        """
        system, linear = self.system, deepcopy(self.linear)
        regress(linear, self.train)
        system.initialise_from(linear)
        system.initialise_as_splines()
        first = FIRST_PRECISION if self.adapts_prior else self.config.model.penalty
        self.state.precisions = system.constant([first] * len(self._groups))
        if self.adapts_prior and attempt == 0:
            # With all weights at zero, only a network's last bias has a gradient, so it stays constant.
            for weight in (*system.network.parameters(), *system.modulation.parameters()):
                weight.zero_()

    @torch.no_grad()
    def likelihood(self) -> float:
        """Return −2 ln L of the rows that the final stage fitted, by filtering whole records."""
        whole = super().innovations(self.final_records)
        return minus_2_log_likelihood(whole, fit_locals(whole, whole.first_locals()))
