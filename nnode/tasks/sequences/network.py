"""The network of `task: sequences`: a layer that gives a state at each row, and a readout that pools them."""

import torch
from torch import Tensor, nn

from nnode.nn import ODERNN, NeuralCDE
from nnode.nn.families import check_weight_count
from nnode.nn.irregular import gaps, interpolated
from nnode.tasks.sequences.settings import ModelSettings, NeuralCDESettings, RNNSettings

POOLED_FEATURES = 128
"""The ReLU units through which each state passes before it is pooled over time."""
LAST_ROW_WEIGHT = 0.5
"""The last row's features are noisier than the mean over all rows, so the readout learns from them slower."""


class TimedGRU(nn.Module):
    """A GRU that is called like `NeuralCDE`. Beside each sample it reads the time since the one before."""

    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.cell = nn.GRU(inputs + 1, width, depth, batch_first=True)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        """Map x [batch, length, inputs] at the times t [batch, length] to [batch, length, width]."""
        return self.cell(torch.cat([gaps(t)[..., None], interpolated(x, t)], 2))[0]


def _sequence_layer(model: ModelSettings, inputs: int) -> nn.Module:
    assert model.width and model.depth
    if isinstance(model, RNNSettings):
        return TimedGRU(inputs, model.width, model.depth)
    if isinstance(model, NeuralCDESettings):
        check_weight_count(model.width**2 * inputs, "Lower model.width, or choose fewer data.features.")
    layer = NeuralCDE if isinstance(model, NeuralCDESettings) else ODERNN
    assert model.activation is not None
    return layer(
        inputs, model.width, depth=model.depth, activation=model.activation, **model.solver.options()
    )


class SequenceNetwork(nn.Module):
    """Maps records [records, rows, 1 + channels], padded with NaN, to [records, outputs].

    The first column is the time. Beside the channels, the sequence layer reads how far through its record a
    row is. Each state passes through one layer of ReLU units, and the output is an affine map of their mean
    over time and of their last values. The mean gives early rows a short path to the loss, and hardly changes
    when rows are missing.

    Args:
        model: The `model` section, with its sizes filled in.
        channels: The encoded features.
        outputs: The classes, or 1.
        time_unit: What the times are divided by: the duration of a typical record.
    """

    def __init__(self, model: ModelSettings, channels: int, outputs: int, time_unit: float) -> None:
        super().__init__()
        assert model.width
        self.time_unit = time_unit
        self.layer = _sequence_layer(model, 1 + channels)
        self.features = nn.Linear(model.width, POOLED_FEATURES)
        self.readout = nn.Linear(2 * POOLED_FEATURES, outputs)

    def forward(self, records: Tensor) -> Tensor:
        t, x = (records[..., 0] - records[:, :1, 0]) / self.time_unit, records[..., 1:]
        is_real, steps = ~t.isnan(), gaps(t)
        duration = steps.sum(1, keepdim=True)
        # The share of the record's duration that has passed, standardised as if uniform on [0, 1].
        progress = (steps.cumsum(1) / torch.where(duration > 0, duration, 1) - 0.5) * 12**0.5
        features = self.features(self.layer(torch.cat([progress[..., None], x], 2), t)).relu()
        # The trapezoidal rule, in which `roll` brings the first gap, 0, to the end. Rows that all have one
        # time count equally.
        weights = torch.where(duration > 0, steps + steps.roll(-1, 1), is_real.to(t))
        mean = (features * (weights / weights.sum(1, keepdim=True))[..., None]).sum(1)
        counts = is_real.long().cumsum(1)
        last = (features * (is_real & (counts == counts[:, -1:]))[..., None]).sum(1)
        return self.readout(torch.cat([mean, LAST_ROW_WEIGHT * last], 1))
