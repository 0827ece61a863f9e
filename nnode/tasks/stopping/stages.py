"""Training the network of one date, given the decisions of all later ones."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nnode.contract import Draw, Loss, Stage
from nnode.tasks.stopping.pool import Pool

SECOND_ORDER_PATHS = 2**16
FIRST_SHARE = 3.0

LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    # The paper's objective: the expected reward, less what no decision can change.
    "reward": lambda scores, gains: (gains.relu() - gains * scores.sigmoid()).mean(),
    # Convex, and least at a score with the sign of the expected gain.
    "cross_entropy": lambda scores, gains: (gains.abs() * F.softplus(scores) - gains.relu() * scores).mean(),
    "mse": F.mse_loss,
}


class Lessons:
    """The training rows of one date at a time. They follow from the seed and the later dates' networks."""

    def __init__(self, networks: nn.ModuleList, pool: Pool) -> None:
        self.networks, self.pool = networks, pool
        self.cache: dict[int, tuple[Tensor, Tensor]] = {}

    def __getitem__(self, date: int) -> tuple[Tensor, Tensor]:
        if date not in self.cache:
            self.cache.clear()
            self.networks[date + 1 :].eval()
            inputs, gains = self.pool.decisions(date)
            if not len(gains):  # No path had a reward to take, so the lesson is to wait.
                inputs, gains = np.zeros((1, inputs.shape[1])), -np.ones(1)
            gains /= np.abs(gains).mean() or 1
            weight = next(self.networks.parameters())
            self.cache[date] = torch.from_numpy(inputs).to(weight), torch.from_numpy(gains).to(weight)
        return self.cache[date]


class Date(Stage):
    def __init__(self, date: int, lessons: Lessons, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.networks, self.date, self.lessons, self.function = lessons.networks, date, lessons, loss
        self.name = f"date {date}"
        self.starts_cold = date + 1 == len(lessons.networks)
        self.share = FIRST_SHARE if self.starts_cold else 1.0

    def parameters(self) -> Iterable[Tensor]:
        return self.networks[self.date].parameters()

    def begin(self) -> None:
        # The region changes little from one date to the next.
        if not self.starts_cold:
            self.networks[self.date].load_state_dict(self.networks[self.date + 1].state_dict())

    def batch(self, draw: Draw) -> tuple[Tensor, Tensor]:
        inputs, gains = self.lessons[self.date]
        rows = draw.rows(min(len(gains), SECOND_ORDER_PATHS) if draw.second_order else len(gains))
        return inputs.index_select(0, rows.to(gains.device)), gains[rows]

    def loss(self, batch: tuple[Tensor, Tensor]) -> Loss:
        inputs, gains = batch
        return Loss(self.function(self.networks[self.date](inputs)[:, 0], gains))
