"""The covariance of fitted weights, and from it each named parameter's standard error and interval."""

import math
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from nnode.config.parameters import Unknown
from nnode.leastsq import BlockJacobian, Covariance, jackknife_root
from nnode.leastsq.covariance import are_correlated
from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.shooting import Shooting
from nnode.tasks.dynamics.windows import Windows
from nnode.tasks.parameters import Bounded

MAX_RELATIVE_ERROR, MAX_RELATIVE_ERROR_BOUNDED = 1e3, 10.0
"""A standard error this many times the value, and the first guess, says that the data set no limit. A
parameter without bounds may be near 0 by chance, so it gets more room."""
LEVEL = 0.95
MIN_RECORDS, MAX_GROUPS, STRETCHES = 4, 40, 8
"""The jackknife leaves out whole records, in at most so many groups. With fewer records it cuts stretches."""


class Uncertainty(NamedTuple):
    """How well the data determine the weights."""

    root: Tensor
    """[weights, k], a square root of their covariance, without the directions that have no effect."""
    undetermined: Tensor
    """[weights], whether each has a part in those directions."""
    noise_freedom: float
    """The degrees of freedom of the estimated noise."""
    freedom: float
    """Those of the covariance."""
    own_freedom: Tensor | None = None
    """[weights], those of each weight's variance, where they differ from `freedom`."""


def _lagged_products(residuals: Tensor, lag: int) -> list[np.ndarray]:
    """Return for each output the products of residuals `lag` observations apart, over their mean square."""
    products = []
    for table in residuals.permute(2, 1, 0).cpu().numpy():
        window, values = np.nonzero(np.isfinite(table))[0], table[np.isfinite(table)]
        size = np.mean(values**2) if values.any() else 1.0
        products.append((values[lag:] * values[:-lag])[window[lag:] == window[:-lag]] / size)
    return products


def autocorrelation(residuals: Tensor, lags: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the autocorrelation at lags from 1, and the number of pairs behind it, each [lags, outputs].

    `residuals` is [points, windows, outputs], and NaN where there is none. A lag counts observations.
    """
    products = (_lagged_products(residuals, lag) for lag in range(1, lags + 1))
    sums, pairs = np.array([[(one.sum(), len(one)) for one in each] for each in products]).transpose(2, 0, 1)
    return sums / np.maximum(pairs, 1), pairs


def allow_for_correlation(
    plain: Uncertainty,
    residuals: Tensor,
    records: Records,
    windows: Windows,
    jacobians: Callable[[Tensor], Iterable[tuple[BlockJacobian, Tensor]]],
    prior: Tensor,
) -> Uncertainty:
    """Return `plain`, or if the residuals are correlated, a covariance that is at least the jackknife's.

    Records that differ and errors that drift both show as autocorrelation. Leaving out a record or a long
    stretch at a time measures their effect on the estimate, whatever form they have.

    Args:
        plain: What independent residuals imply.
        residuals: As for `autocorrelation`.
        records: What was fitted.
        windows: The windows of the fit.
        jacobians: Given each observation's group, [windows, cells], yields the blocks and their rows' groups.
        prior: [rows, weights], the Jacobian of the residuals of any prior on the weights.
    """
    if not are_correlated(np.concatenate(_lagged_products(residuals, 1))):
        return plain
    points = windows.points.T.cpu().numpy()
    fitted, position = np.unique(records.record[points], return_inverse=True)
    if len(fitted) >= MIN_RECORDS:
        count, groups = min(len(fitted), MAX_GROUPS), position % MAX_GROUPS
    else:
        count, groups = (
            STRETCHES,
            (np.cumsum(records.observed)[points] - 1) * STRETCHES // records.observed.sum(),
        )
    cells = torch.from_numpy(groups).to(prior.device).repeat_interleave(windows.outputs[0, 0].numel(), 1)
    root, own = jackknife_root(
        jacobians(cells), count, plain.root, prior, conservative=len(fitted) < MIN_RECORDS
    )
    return plain._replace(
        root=root, freedom=min(count - 1, plain.freedom), own_freedom=own.clamp(max=plain.freedom)
    )


def least_squares_uncertainty(
    shooting: Shooting,
    nodes: Tensor,
    records: Records,
    weights: list[Tensor],
    prior: Tensor,
    mechanistic: bool,
) -> Uncertainty:
    """Return the covariance of `weights` at a least-squares fit. It allows for the fitted nodes.

    Args:
        shooting: The least-squares problem.
        nodes: [windows, states], the fitted nodes.
        records: What its windows were cut from.
        weights: The system's weights.
        prior: [weights], the factor that makes each a residual of its prior, or 0.
        mechanistic: Whether the model is the user's equations. A black box has too many weights for the
            jackknife, so its residuals are discounted by their autocorrelation time.
    """
    freedom = shooting.count - shooting.fitted_states - int((prior == 0).sum())
    variance = float(shooting.residuals(nodes).square().sum()) / max(freedom, 1)
    covariance = Covariance(chain([prior.diag()], shooting.linearise(nodes, weights)))
    if not mechanistic:
        variance *= min(shooting.autocorrelation_time(nodes), shooting.count)
    undetermined, freedom = covariance.undetermined | (freedom < 1), max(freedom, 1)
    plain = Uncertainty(covariance.root * variance**0.5, undetermined, freedom, freedom)
    if not mechanistic:
        return plain

    def jacobians(groups: Tensor) -> Iterable[tuple[BlockJacobian, Tensor]]:
        # The rows of a node's prior are in no group.
        groups = torch.nn.functional.pad(groups, (0, nodes.shape[1]), value=-1)
        return ((block, groups[block.blocks]) for block in shooting.linearise(nodes, weights))

    return allow_for_correlation(
        plain, shooting.errors(nodes), records, shooting.windows, jacobians, prior.diag()
    )


def effect_units(unknowns: Bounded) -> list[float]:
    """Return for each parameter the factor from its unconstrained `raw` to the scale of its random effect.

    That scale is the logit of its position between two bounds, the logarithm of its distance from a single
    bound, or the value itself if it has no bound.
    """
    triples = zip(unknowns.unknowns.values(), unknowns.bounded, unknowns.units.tolist(), strict=True)
    return [unit * (1.0 if bounded else abs(one.init) or 1.0) for one, bounded, unit in triples]


def parameter_estimates(unknowns: Bounded, uncertainty: Uncertainty) -> dict[str, Any]:
    """Return the `value`, `std_error`, `interval`, `determined` and perhaps `at_bound` of each parameter.

    The parameters must be the first of the weights that `uncertainty` describes.
    """
    raw = unknowns.raw
    if not raw.numel():
        return {}
    with torch.enable_grad():
        values = torch.cat(list(unknowns().values()))
        (derivatives,) = torch.autograd.grad(values.sum(), raw)
    raw_errors = uncertainty.root[: len(raw)].norm(dim=1).to(raw)
    own = uncertainty.own_freedom
    freedom = [uncertainty.freedom] * len(raw) if own is None else own[: len(raw)].tolist()
    quantiles = stdtrit(freedom, (1 + LEVEL) / 2).tolist()
    ends = unknowns(raw + raw.new_tensor(quantiles) * torch.stack([-raw_errors, raw_errors]))
    described = {}
    for place, (name, unknown) in enumerate(unknowns.unknowns.items()):
        value, error = float(values[place]), float(raw_errors[place] * derivatives[place].abs())
        quantile = quantiles[place]
        limit = MAX_RELATIVE_ERROR_BOUNDED if unknowns.bounded[place] else MAX_RELATIVE_ERROR
        known = not uncertainty.undetermined[place] and error < limit * (
            max(abs(value), abs(unknown.init)) or 1
        )
        bounds = [bound for bound in (unknown.min, unknown.max) if bound is not None]
        gap = min((abs(value - bound) for bound in bounds), default=math.inf)
        if not known:
            interval = [unknown.min, unknown.max]
        elif quantile * error < gap:
            interval = sorted(ends[name][:, 0].tolist())
        else:
            # The bound itself fits about as well. No interval on the logarithmic scale could include it.
            interval = [_clipped(value + sign * quantile * error, unknown) for sign in (-1, 1)]
        described[name] = {
            "value": value,
            "std_error": error if known else None,
            "interval": interval,
            "determined": bool(known),
        }
        # At a bound, the parameter has all but reached it, and lies within one standard error of it.
        if error > gap and any(abs(value - bound) <= 1e-4 * abs(unknown.init - bound) for bound in bounds):
            described[name]["at_bound"] = True
    return described


def _clipped(value: float, unknown: Unknown) -> float:
    value = value if unknown.min is None else max(value, unknown.min)
    return value if unknown.max is None else min(value, unknown.max)
