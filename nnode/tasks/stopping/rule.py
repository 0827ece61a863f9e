"""Stopping rules. At each date but the last, a rule gives a state a score, and stops where it is positive.

A date is the index, from 0, of a time at which the process may be stopped. The state has `size` components.
"""

from abc import ABC, abstractmethod
from typing import Self

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from nnode.data import Scaler
from nnode.nn.standardize import Standardize
from nnode.tasks.stopping.payoff import Payoff

NETWORK_ROWS = 2048
"""How many rows go through a network at once."""


class Features(BaseModel, frozen=True):
    """Makes the inputs of a rule: the state and its reward, standardised by one scaler at every date."""

    scaler: Scaler
    sorts: bool
    """Whether the states are sorted, because the process and the payoff are symmetric in them."""
    waits_at_zero: bool
    """Whether a reward of 0 always means continue, because no reward is negative."""

    @classmethod
    def fit(cls, paths: np.ndarray, payoff: Payoff, *, exchangeable: bool) -> Self:
        """Fit to `paths` [dates, paths, size]. `exchangeable` says whether the process is symmetric."""
        rewards = np.stack([payoff(date, states) for date, states in enumerate(paths)])
        sorts = exchangeable and payoff.is_symmetric(paths)
        # An option's reward is exactly 0 on many paths. Only such a floor is evidence that no reward outside
        # this sample is negative.
        waits = bool(rewards.min() == 0 and np.mean(rewards == 0) > 1e-3)
        values = np.concatenate([np.sort(paths, axis=2) if sorts else paths, rewards[..., None]], axis=2)
        decision_values = values[rewards > 0] if waits and np.count_nonzero(rewards) > 100 else values
        return cls(scaler=Scaler.fit(decision_values), sorts=sorts, waits_at_zero=waits)

    def decision_rows(self, rewards: np.ndarray) -> np.ndarray:
        """Return the indices of the paths on which stopping could pay, given their `rewards` [paths]."""
        return np.flatnonzero(rewards) if self.waits_at_zero else np.arange(len(rewards))

    def __call__(self, states: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        """Return the inputs [paths, size + 1] for `states` [paths, size] and their `rewards` [paths]."""
        values = np.column_stack([np.sort(states, axis=1) if self.sorts else states, rewards])
        values -= np.array(self.scaler.mean, values.dtype)
        values /= np.array(self.scaler.scale, values.dtype)
        return values


class Rule(ABC):
    """A stopping rule for `payoff`. Subclasses define `scores`. At the date `last`, every path stops."""

    def __init__(self, payoff: Payoff, features: Features) -> None:
        self.payoff, self.features = payoff, features
        self.last = len(payoff.times) - 1

    @abstractmethod
    def scores(self, date: int, inputs: np.ndarray) -> np.ndarray:
        """Return a score [paths] for each row of `features`' inputs, which is positive to stop at `date`."""

    def decide(self, date: int, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return whether the rule stops each of `states` [paths, size], and each one's discounted reward."""
        rewards = self.payoff(date, states)
        stops = np.full(len(states), date == self.last)
        if date < self.last and len(rows := self.features.decision_rows(rewards)):
            stops[rows] = self.scores(date, self.features(states[rows], rewards[rows])) > 0
        return stops, rewards * self.payoff.discounts[date]

    def apply_to_paths(self, paths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the date at which the rule stops each of `paths` [dates, paths, size], and its reward.

        The rewards are discounted to time 0.
        """
        dates, earned = np.zeros(paths.shape[1], int), np.zeros(paths.shape[1])
        alive = np.arange(paths.shape[1])
        for date, states in enumerate(paths):
            if len(alive):
                stops, earned[alive] = self.decide(date, states[alive])
                dates[alive], alive = date, alive[~stops]
        return dates, earned


class NetworkRule(Rule):
    """The rule whose score at each date is the output of that date's entry in `networks`."""

    def __init__(self, payoff: Payoff, features: Features, networks: nn.ModuleList) -> None:
        super().__init__(payoff, features)
        self.networks = networks

    @torch.no_grad()
    def scores(self, date: int, inputs: np.ndarray) -> np.ndarray:
        network = self.networks[date]
        blocks = torch.from_numpy(inputs).to(next(network.parameters())).split(NETWORK_ROWS)
        return torch.cat([network(block) for block in blocks])[:, 0].cpu().numpy()


class PortableRule(nn.Module):
    """A `NetworkRule` in torch alone, for export.

    It maps rows of (the date's index, the states) to [rows, 1], a value that is above ½ where the rule
    stops.
    """

    times: Tensor

    def __init__(self, rule: NetworkRule) -> None:
        super().__init__()
        self.networks, self.payoff, self.features = rule.networks, rule.payoff, rule.features
        weight = next(rule.networks.parameters())
        self.register_buffer("times", torch.tensor(rule.payoff.times).to(weight))
        self.standardize = Standardize(rule.features.scaler.mean, rule.features.scaler.scale).to(weight)

    def forward(self, x: Tensor) -> Tensor:
        dates, states = x[:, :1].round().long().clamp(0, len(self.networks)), x[:, 1:]
        rewards = self.payoff.evaluate(torch, self.times[dates], states).to(x.dtype)
        values = torch.cat([states.sort(1).values if self.features.sorts else states, rewards], 1)
        inputs = self.standardize(values)
        outputs = torch.cat([network(inputs) for network in self.networks], 1).sigmoid()
        if self.features.waits_at_zero:
            outputs = outputs * (rewards != 0)
        return torch.cat([outputs, torch.ones_like(rewards)], 1).gather(1, dates)
