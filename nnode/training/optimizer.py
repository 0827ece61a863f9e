"""The interface of an optimiser, and the first-order ones.

They work on one flat vector. `torch.optim` would cost more than a second of imports, and more per step
than a small model's arithmetic.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from nnode.compiler import internals
from nnode.config.train import Train
from nnode.training.objective import Objective

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
"""Adam's constants."""


class Optimizer(ABC):
    """Minimises `objective` by changing its flat weights in place, under the settings in `train`."""

    def __init__(self, objective: Objective, train: Train) -> None:
        self.objective = objective
        self.train = train
        self.values = objective.weights.values
        self.gradient = objective.weights.gradient
        self.state: dict[str, Tensor] = self.initial_state()
        """All that it remembers between steps. A checkpoint stores it."""

    @abstractmethod
    def initial_state(self) -> dict[str, Tensor]:
        """Return `state` as it is before the first step."""

    @abstractmethod
    def step(self, lr: float) -> float:
        """Update the weights and return the loss before. An infinite loss means that nothing changed."""


class FirstOrder(Optimizer):
    """Takes the gradient, clips it and applies weight decay. Subclasses write the `update`."""

    decoupled_decay = False
    """Whether weight decay shrinks the weights directly, and is not added to the gradient."""

    def __init__(self, objective: Objective, train: Train) -> None:
        super().__init__(objective, train)
        self.decayed = objective.weights.matrix_mask() if train.weight_decay else None

    def step(self, lr: float) -> float:
        """Take one step at the rate `lr`. Return the loss before it, or infinity if no step was taken."""
        value = self.objective.differentiate()
        if value == math.inf:
            return value
        if 0 < self.train.clip < self.objective.gradient_norm:
            self.gradient.mul_(self.train.clip / self.objective.gradient_norm)
        if self.decayed is not None and self.decoupled_decay:
            self.values.addcmul_(self.values, self.decayed, value=-lr * self.train.weight_decay)
        elif self.decayed is not None:
            self.gradient.addcmul_(self.values, self.decayed, value=self.train.weight_decay)
        self.objective.stage.proximal_step(lr)
        self.update(lr)
        return value

    @abstractmethod
    def update(self, lr: float) -> None:
        """Change `values` in place, from `gradient` and the learning rate `lr`."""


class SGD(FirstOrder):
    """Gradient descent, with heavy-ball momentum if `train.momentum` is set."""

    def initial_state(self) -> dict[str, Tensor]:
        return {"velocity": torch.zeros_like(self.values)} if self.train.momentum else {}

    def update(self, lr: float) -> None:
        direction = self.gradient
        if self.train.momentum:
            direction = self.state["velocity"].mul_(self.train.momentum).add_(self.gradient)
        self.values.sub_(direction, alpha=lr)


class Adam(FirstOrder):
    """Adam (Kingma and Ba 2015) with the usual constants, as one call of torch's fused kernel."""

    def initial_state(self) -> dict[str, Tensor]:
        count = torch.zeros((), dtype=torch.float32, device=self.values.device)
        self.one = count + 1
        return {
            "mean": torch.zeros_like(self.values),
            "square": torch.zeros_like(self.values),
            "count": count,
        }

    def update(self, lr: float) -> None:
        state = self.state
        tensors: tuple[Any, ...] = (
            [self.values],
            [self.gradient],
            [state["mean"]],
            [state["square"]],
            [],
            [state["count"].add_(self.one)],
        )
        internals.fused_adam(
            *tensors,
            lr=lr,
            beta1=BETA1,
            beta2=BETA2,
            weight_decay=0.0,
            eps=EPSILON,
            amsgrad=False,
            maximize=False,
        )


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter 2019)."""

    decoupled_decay = True
