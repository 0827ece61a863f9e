"""Fitting the linear state-space model: a regression on derivatives, refined by multiple shooting."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from nnode.leastsq import NormalEquations, levenberg_marquardt_step
from nnode.tasks.dynamics.records import Records
from nnode.tasks.dynamics.residuals import ErrorModel
from nnode.tasks.dynamics.shooting import Shooting
from nnode.tasks.dynamics.systems.statespace import Linear
from nnode.tasks.linear import fit_linear

MAX_POINTS = 4096
"""The points that are fitted."""
LONG_WINDOW = 32
"""The longest window spans this many time scales, or `MAX_POINTS` if that is more."""
MAX_STEPS, MIN_DECREASE = 12, 5e-3
"""At each horizon: the most steps, and the part of the loss that a step must remove for another to follow."""


def fit_linear_system(linear: Linear, records: Records, horizons: list[int]) -> None:
    """Fit `linear` to `records` in place, on windows of each of the rising `horizons`.

    The baseline must not depend on `train.optimizer`, so it does not go through the trainer.
    """
    regress(linear, records)
    error_model = ErrorModel.standardised(linear.scales)
    for horizon in [*horizons, max(MAX_POINTS, LONG_WINDOW * linear.scales.rows)]:
        # A mode that grows may help in short windows and ruin a free run. Only long ones can tell.
        if horizon > horizons[-1]:
            rates = torch.linalg.eigvals(linear.linear.weight[:, : linear.size]).real
            if rates.max() <= 0 or np.diff(records.edges).max() <= horizons[-1]:
                break
        shooting = Shooting.covering(linear, records, error_model, horizon, MAX_POINTS)
        nodes = _refine(replace(shooting, node_prior=0.1 * float(linear.noise)))
    linear.centre.copy_(nodes[shooting.windows.at_origin[0, :, 0]].mean(0).nan_to_num(0.0))


def regress(linear: Linear, records: Records) -> None:
    """Set the weights by a ridge regression of the states' finite differences on the states and inputs.

    The first hidden states stand for the outputs' derivatives, and any others for lags of the first states.
    """
    scales, size = linear.scales, linear.size
    point, reach = np.arange(len(records.time)), max(scales.rows // 4, 1)
    before = np.maximum(point - reach, records.edges[:-1][records.record])
    after = np.minimum(point + reach, records.edges[1:][records.record] - 1)
    elapsed = np.where(after > before, records.time[after] - records.time[before], np.inf) / scales.time

    def derivative(values: np.ndarray) -> np.ndarray:
        return (values[after] - values[before]) / elapsed[:, None]

    outputs = records.interpolated_outputs(scales.outputs)
    states = np.hstack([outputs, derivative(outputs)])[:, :size]
    known = states.shape[1]
    given = scales.given.transform(records.given)
    fit = fit_linear(np.hstack([states, given]), derivative(states), ridge=1e-3)
    weight = np.zeros(linear.linear.weight.shape)
    weight[:known, :known], weight[:known, size:] = fit.weights.T[:, :known], fit.weights.T[:, known:]
    # Shift the eigenvalues so that no mode grows.
    growth = np.linalg.eigvals(weight[:known, :known]).real.max()
    weight[:known, :known] -= max(growth, 0) * np.eye(known)
    # Each further state is a slower lag, with a small coupling so that it has a gradient.
    for state in range(known, size):
        rate = 2.0 ** (known - state)
        weight[state, state], weight[state, state - known] = -rate, rate
        weight[state, size:], weight[state % known, state] = 0.3 * rate, 0.01
    linear.linear.weight.copy_(linear.constant(weight))
    linear.linear.bias.zero_()[:known] = linear.constant(fit.intercept)


def _refine(shooting: Shooting) -> Tensor:
    """Fit the weights and the nodes together by Levenberg-Marquardt, and return the nodes."""
    system, parameters = shooting.system, list[Tensor](shooting.system.parameters())
    nodes = shooting.fit_nodes(shooting.observed_nodes(), 1)
    loss, damping = float(shooting.residuals(nodes).square().sum()), math.nan

    def loss_after(step: Tensor) -> float:
        vector_to_parameters(weights + step, parameters)
        return float(shooting.residuals(nodes + node_step + sensitivity @ step).square().sum())

    for _ in range(MAX_STEPS):
        blocks = [block.eliminate() for block in shooting.linearise(nodes, parameters)]
        residuals, jacobian, node_step, sensitivity = map(torch.cat, zip(*blocks, strict=True))
        weights = parameters_to_vector(parameters)
        equations = NormalEquations([(residuals, jacobian)], weights)
        if (found := levenberg_marquardt_step(equations, loss, loss_after, damping)) is None:
            vector_to_parameters(weights, parameters)
            break
        step, damping = found
        before, loss = loss, loss_after(step)
        nodes = nodes + node_step + sensitivity @ step
        if loss > (1 - MIN_DECREASE) * before:
            break
    # Parameters that are views of one vector could not be stored.
    for parameter in parameters:
        parameter.data = parameter.data.clone()
    system.noise.fill_(min(shooting.variance(nodes), 1.0) ** 0.5)
    return nodes
