"""Training the network of one date, given the decisions of all later ones.

A path's gain is its discounted reward for stopping now, less what the later decisions earn on it.
"""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnode.contract import Draw, Loss, Stage
from nnode.tasks.stopping.simulation import BackwardInduction

SECOND_ORDER_PATHS = 2**16
"""The most paths in the fixed batch of a second-order optimiser."""
FIRST_SHARE = 3.0
"""The first stage gets this many times the steps of each other one: only it starts from random weights."""

LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    # The objective of Becker, Cheridito and Jentzen, as the reward lost against deciding with hindsight.
    "reward": lambda scores, gains: (gains.relu() - gains * scores.sigmoid()).mean(),
    # Cross-entropy weighted by |gain|. It is convex, and its minimiser has the sign of the expected gain.
    "cross_entropy": lambda scores, gains: (gains.abs() * F.softplus(scores) - gains.relu() * scores).mean(),
    "mse": F.mse_loss,
}
"""The choices of `train.loss`. Each takes the network's scores and the gains from stopping, both [paths]."""


class TrainingData:
    """The training rows of one date at a time. They depend only on the seed and the later dates' networks."""

    def __init__(self, networks: nn.ModuleList, induction: BackwardInduction) -> None:
        self.networks, self.induction = networks, induction
        self.cache: dict[int, tuple[Tensor, Tensor]] = {}

    def __getitem__(self, date: int) -> tuple[Tensor, Tensor]:
        """Return the inputs [rows, size + 1] at `date`, and the gains [rows] scaled to a mean size of 1."""
        if date not in self.cache:
            self.cache.clear()
            self.networks[date + 1 :].eval()
            inputs, gains = self.induction.training_rows(date)
            if not len(gains):  # No path had a reward to take, so teach the network to continue.
                inputs, gains = np.zeros((1, inputs.shape[1])), -np.ones(1)
            gains /= np.abs(gains).mean() or 1
            weight = next(self.networks.parameters())
            self.cache[date] = torch.from_numpy(inputs).to(weight), torch.from_numpy(gains).to(weight)
        return self.cache[date]


class DateStage(Stage):
    """Trains the network of `date` on `data` by `loss`. The stages run from the last date to the first."""

    def __init__(self, date: int, data: TrainingData, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.networks, self.date, self.data, self.function = data.networks, date, data, loss
        self.name = f"date {date}"
        self.is_first = date + 1 == len(data.networks)
        self.share = FIRST_SHARE if self.is_first else 1.0

    def parameters(self) -> Iterable[Tensor]:
        return self.networks[self.date].parameters()

    def begin(self) -> None:
        """Start from the trained weights of the next date."""
        # The exercise region changes little from one date to the next.
        if not self.is_first:
            self.networks[self.date].load_state_dict(self.networks[self.date + 1].state_dict())

    def batch(self, draw: Draw) -> tuple[Tensor, Tensor]:
        """Return the inputs [paths, size + 1] and the gains [paths] of this step's paths."""
        inputs, gains = self.data[self.date]
        rows = draw.rows(min(len(gains), SECOND_ORDER_PATHS) if draw.second_order else len(gains))
        return inputs.index_select(0, rows.to(gains.device)), gains[rows]

    def loss(self, batch: tuple[Tensor, Tensor]) -> Loss:
        inputs, gains = batch
        return Loss(self.function(self.networks[self.date](inputs)[:, 0], gains))
