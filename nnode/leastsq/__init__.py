"""Nonlinear least squares: minimise ‖r(θ)‖², and say how well the data determine θ.

| Module | Job |
|---|---|
| `jacobian` | The Jacobian J of the residuals r in the weights θ, by autograd |
| `normal` | Sum JᵀJ and Jᵀr block by block, and solve the damped normal equations |
| `levenberg` | One Levenberg-Marquardt step on those equations |
| `blocks` | Unknowns that each affect one block of residuals: solve for them, or eliminate them |
| `covariance` | Standard errors, and the weights that the data leave undetermined |
| `evidence` | The strength of Gaussian priors on the weights, chosen from the data |
"""

from nnode.leastsq.blocks import BlockJacobian, Eliminated, minimise_blocks
from nnode.leastsq.covariance import Covariance, jackknife_root
from nnode.leastsq.evidence import occam_penalty, update_precisions
from nnode.leastsq.jacobian import RowCopies, flat_gradients, jacobian_rows
from nnode.leastsq.levenberg import levenberg_marquardt_step
from nnode.leastsq.normal import LocalModel, NormalEquations, Quadratic, StepLimit

__all__ = [
    "BlockJacobian",
    "Covariance",
    "Eliminated",
    "LocalModel",
    "NormalEquations",
    "Quadratic",
    "RowCopies",
    "StepLimit",
    "flat_gradients",
    "jackknife_root",
    "jacobian_rows",
    "levenberg_marquardt_step",
    "minimise_blocks",
    "occam_penalty",
    "update_precisions",
]
