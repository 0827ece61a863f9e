"""A forecaster in the user's units, for export."""

import torch
from torch import Tensor, nn

from nnode.contract import Portable
from nnode.data.encoding import NumberFeature
from nnode.nn.standardize import Standardize
from nnode.tasks.forecast.frequency import CYCLE_INPUTS
from nnode.tasks.forecast.model import Forecaster
from nnode.tasks.forecast.series import Preprocessing
from nnode.tasks.forecast.settings import ForecastData


class ForecasterInUserUnits(nn.Module):
    """Maps `[batch, lags, inputs]` to `[batch, horizon * targets]`. The calendar is the last row's."""

    def __init__(self, model: Forecaster, mean: list[float], scale: list[float]) -> None:
        super().__init__()
        self.model, self.channels, targets = model, len(mean), model.shape.targets
        self.standardize = Standardize(mean, scale).to(model.weights)
        self.to_user_units = Standardize(mean[:targets], scale[:targets], inverse=True).to(model.weights)

    def forward(self, window: Tensor) -> Tensor:
        past, calendar = self.standardize(window[..., : self.channels]), window[:, -1, self.channels :]
        return self.to_user_units(self.model(past, calendar)).flatten(1)


def portable(model: Forecaster, data: ForecastData, preprocessing: Preprocessing) -> Portable:
    """Return `model` with its scalers, example windows, and the names of its inputs and outputs."""
    mean, scale = list(preprocessing.scaler.mean), list(preprocessing.scaler.scale)
    for feature in preprocessing.others.features:
        for output in feature.outputs:
            scaled = feature if isinstance(feature, NumberFeature) and output == feature.name else None
            mean.append(scaled.mean if scaled else 0.0)
            scale.append(scaled.scale if scaled else 1.0)
    module = ForecasterInUserUnits(model, mean, scale)
    calendar = [f"{cycle} {k}" for cycle in data.calendar or [] for k in range(CYCLE_INPUTS[cycle])]
    noise = torch.randn(4, model.shape.lags, len(mean), generator=torch.Generator().manual_seed(0))
    example = nn.functional.pad(
        Standardize(mean, scale, inverse=True)(noise).to(model.weights), (0, len(calendar))
    )
    outputs = [f"{name} +{step}" for step in range(1, data.horizon + 1) for name in data.target]
    return Portable(module, example, [*data.target, *preprocessing.others.outputs, *calendar], outputs)
