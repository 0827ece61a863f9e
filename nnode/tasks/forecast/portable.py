"""A forecaster in the user's units, for export."""

import torch
from torch import Tensor, nn

from nnode.contract import Portable
from nnode.data.encoding import NumberFeature
from nnode.tasks.forecast.clock import CYCLE_INPUTS
from nnode.tasks.forecast.model import Forecaster
from nnode.tasks.forecast.series import Layout
from nnode.tasks.forecast.settings import ForecastData


class InUnits(nn.Module):
    """Maps `[batch, lags, inputs]` to `[batch, horizon * targets]`. The calendar is the last row's."""

    mean: Tensor
    scale: Tensor

    def __init__(self, model: Forecaster, mean: list[float], scale: list[float]) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("mean", model.weights.new_tensor(mean))
        self.register_buffer("scale", model.weights.new_tensor(scale))

    def forward(self, window: Tensor) -> Tensor:
        channels, targets = self.mean.shape[0], self.model.shape.targets
        forecasts = self.model((window[..., :channels] - self.mean) / self.scale, window[:, -1, channels:])
        return (forecasts * self.scale[:targets] + self.mean[:targets]).flatten(1)


def portable(model: Forecaster, data: ForecastData, layout: Layout) -> Portable:
    mean, scale = list(layout.scaler.mean), list(layout.scaler.scale)
    for feature in layout.others.features:
        for output in feature.outputs:
            scaled = feature if isinstance(feature, NumberFeature) and output == feature.name else None
            mean.append(scaled.mean if scaled else 0.0)
            scale.append(scaled.scale if scaled else 1.0)
    module = InUnits(model, mean, scale)
    calendar = [f"{cycle} {k}" for cycle in data.calendar or [] for k in range(CYCLE_INPUTS[cycle])]
    noise = torch.randn(4, model.shape.lags, len(mean), generator=torch.Generator().manual_seed(0))
    example = nn.functional.pad(noise.to(module.mean) * module.scale + module.mean, (0, len(calendar)))
    outputs = [f"{name} +{step}" for step in range(1, data.horizon + 1) for name in data.target]
    return Portable(module, example, [*data.target, *layout.others.outputs, *calendar], outputs)
