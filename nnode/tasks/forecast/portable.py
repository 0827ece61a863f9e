"""A forecaster in the user's units, for export."""

import torch
from torch import Tensor, nn

from nnode.contract import Portable
from nnode.data.encoding import NumberFeature
from nnode.nn.standardize import Standardize
from nnode.tasks.forecast.frequency import CYCLE_INPUTS
from nnode.tasks.forecast.levels import Level
from nnode.tasks.forecast.model import Forecaster
from nnode.tasks.forecast.series import Preprocessing
from nnode.tasks.forecast.settings import ForecastData
from nnode.tasks.forecast.windows import Inputs, standardised_zeros

EXAMPLE_WINDOWS = 4


class ForecasterInUserUnits(nn.Module):
    """Maps `[batch, rows, inputs]` to `[batch, horizon * targets]`.

    The rows are the `lags`, followed by the horizon if there are known columns. The inputs are the targets,
    the other channels, the calendar and, with several `levels`, the number of the series. Those last two are
    read from the window's last row.
    """

    levels: Tensor
    """`[series, 3, targets]`: the mean, the scale and the sign."""

    def __init__(self, model: Forecaster, levels: list[Level], mean: list[float], scale: list[float]) -> None:
        """`mean` and `scale` standardise the channels that are not targets."""
        super().__init__()
        self.model, self.standardize = model, Standardize(mean, scale).to(model.weights)
        self.register_buffer(
            "levels", model.weights.new_tensor([[one.mean, one.scale, one.sign] for one in levels])
        )

    def forward(self, rows: Tensor) -> Tensor:
        shape = self.model.shape
        channels, last = shape.targets + shape.others, rows[:, shape.lags - 1]
        levels = self.levels[last[:, -1].long()] if len(self.levels) > 1 else self.levels
        mean, scale, sign = levels.split(1, 1)
        targets = rows[..., : shape.targets]
        values = torch.cat(
            [(targets - mean) / scale, self.standardize(rows[..., shape.targets : channels])], 2
        )
        known = values[:, shape.lags :, self.model.steps.known] if self.model.steps.known else values[:, :0]
        calendar = last[:, channels : channels + shape.calendar]
        inputs = Inputs(values[:, : shape.lags], calendar, known, standardised_zeros(mean, scale))
        forecasts = self.model(inputs) * scale + mean
        keeps_sign = (targets[:, : shape.lags] * sign).amin(1, keepdim=True) >= 0
        return forecasts.masked_fill(keeps_sign & (forecasts * sign < 0), 0).flatten(1)


def portable(model: Forecaster, data: ForecastData, preprocessing: Preprocessing) -> Portable:
    """Return `model` with its scalers, example windows, and the names of its inputs and outputs."""
    levels = preprocessing.levels or {"": preprocessing.pooled}
    mean, scale = [], []
    for feature in preprocessing.others.features:
        for output in feature.outputs:
            scaled = feature if isinstance(feature, NumberFeature) and output == feature.name else None
            mean.append(scaled.mean if scaled else 0.0)
            scale.append(scaled.scale if scaled else 1.0)
    module = ForecasterInUserUnits(model, list(levels.values()), mean, scale)
    unscaled = [f"{cycle} {k}" for cycle in data.calendar or [] for k in range(CYCLE_INPUTS[cycle])]
    if len(levels) > 1:
        unscaled.append(f"{data.group} ({', '.join(f'{k} = {label}' for k, label in enumerate(levels))})")
    first, rows = next(iter(levels.values())), model.shape.lags + data.horizon * bool(model.steps.known)
    size = EXAMPLE_WINDOWS, rows, len(data.target) + len(mean)
    noise = torch.randn(size, generator=torch.Generator().manual_seed(0))
    values = Standardize(first.mean + mean, first.scale + scale, inverse=True)(noise).to(model.weights)
    inputs = [*data.target, *preprocessing.others.outputs, *unscaled]
    outputs = [f"{name} +{step}" for step in range(1, data.horizon + 1) for name in data.target]
    return Portable(module, nn.functional.pad(values, (0, len(unscaled))), inputs, outputs)
