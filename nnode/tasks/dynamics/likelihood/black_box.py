"""The fit of a Neural SDE by maximum likelihood, with a Gaussian prior on its networks."""

from copy import deepcopy

import torch
from torch import Tensor

from nnode.tasks.dynamics.baseline import regress
from nnode.tasks.dynamics.likelihood.conditional import fit_locals
from nnode.tasks.dynamics.likelihood.fit import LikelihoodFit
from nnode.tasks.dynamics.likelihood.innovations import Innovations
from nnode.tasks.dynamics.likelihood.marginal import minus_2_log_likelihood
from nnode.tasks.dynamics.multistart import FINAL_POINTS
from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.systems.stochastic import StochasticNeural
from nnode.tasks.dynamics.windows import Windows

POLYNOMIAL_SIZE = 10.0
"""How much larger the polynomial's coefficients may be than the networks' weights. The time scale of a noisy
system is that of its slowest motion, such as hops between wells, and the drift may be far faster."""


class NeuralSDEFit(LikelihoodFit):
    """Starts each attempt from a linear drift and a constant diffusion. Arguments are as for the base."""

    system: StochasticNeural  # type: ignore[assignment]
    tolerances = (0.5, 2.0)
    """One weight that fits only noise gains about 1."""

    def logarithmic(self) -> Tensor:
        """Return a mask [shared] of the unknowns that are logarithms."""
        return self.mask([self.system.log_diffusion, self.variability.log_noise])

    def prior_factors(self) -> Tensor:
        """Return [shared]: the factor that makes each penalised weight a residual of its prior, else 0."""
        polynomial = self.system.polynomial
        weak = self.mask(list(polynomial.parameters()) if polynomial else [])
        return super().prior_factors() * torch.where(weak, 1 / POLYNOMIAL_SIZE, 1.0)

    def innovations(self, records: Records) -> Innovations:
        """Return the model on windows of `records`. Their length bounds the memory of the derivatives."""
        windows = Windows.cover(records, self.horizon_limit, FINAL_POINTS, self.system.centre)
        return Innovations(self.system, self.variability, windows)

    def first_guess(self, attempt: int) -> None:
        """Set the weights from a regression, and draw new networks.

        The linear baseline is no start, since it is fitted by free runs, which process noise defeats.
        """
        linear = deepcopy(self.linear)
        regress(linear, self.train)
        self.system.initialise_from(linear)
        self.system.enlarge_hidden_weights()

    @torch.no_grad()
    def likelihood(self) -> float:
        """Return −2 ln L of the rows that the final stage fitted, by filtering whole records."""
        whole = super().innovations(self.final_records)
        return minus_2_log_likelihood(whole, fit_locals(whole, whole.first_locals()))
