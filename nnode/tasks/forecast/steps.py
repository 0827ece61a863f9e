"""The inputs of each step of the horizon: its calendar, its known columns, and the seasons before it."""

import numpy as np
import torch
from torch import Tensor, nn

from nnode.data.dates import DAY
from nnode.tasks.forecast.frequency import CYCLE_INPUTS, MONDAY, YEAR, Frequency, calendar
from nnode.tasks.forecast.settings import Cycle

MAX_SEASONS = 14
"""Two weeks of days, so that the same hour of the same weekday is seen twice."""
KNOWN_VIEWS = 4
"""The values of a known column that are inputs of a step: at the step, the step before it, the origin, and
the latest row of the window that lies whole seasons before the step (without seasons, the window's mean)."""


def pick(values: Tensor, steps: Tensor | None) -> Tensor:
    """Return `[windows, horizon, ...]` at each window's `steps`, `[windows, n]`, or whole if that is None."""
    if steps is None:
        return values
    return values[torch.arange(steps.shape[0], device=steps.device)[:, None], steps]


class StepInputs(nn.Module):
    """Looks up the inputs of each step in a window. It has no weights.

    Args:
        lags: The rows in a window.
        horizon: The steps that are forecast.
        period: The rows in the shortest season, or 0 if the window holds none.
        known: The positions of the channels whose future is known.
        cycles: The calendar cycles that are inputs.
        clock: The sampling frequency.
        harmonics: How many waves encode a step's day of the year: of 1, 2, 4, ... cycles a year.
    """

    same_phase: Tensor
    """`[horizon, seasons]`: the rows of the window that lie whole seasons before each step, latest first."""
    positions: Tensor
    """`[horizon, 2]`: how far ahead each step is, on a linear and on a logarithmic scale."""
    hours_of_week: Tensor
    """`[calendar inputs]`: its product with the origin's calendar is the origin's hour of the week."""
    week: Tensor
    """`[168, horizon]`: each step's hour of the week, by that of the origin."""
    week_inputs: Tensor
    """`[168, inputs]`: the hour and the weekday, one-hot, for each hour of the week."""
    days_of_year: Tensor
    """`[calendar inputs, 366]`: its product with the origin's calendar peaks at its day of the year."""
    days_ahead: Tensor
    """`[horizon]`: about how many days each step lies after the origin."""
    year_inputs: Tensor
    """`[366, 2 * harmonics]`: the sines and cosines for each day of the year."""

    def __init__(
        self,
        lags: int,
        horizon: int,
        period: int,
        known: list[int],
        cycles: list[Cycle],
        clock: Frequency,
        harmonics: int,
    ) -> None:
        super().__init__()
        self.known, ahead = known, np.arange(horizon)
        self.seasons = min(lags // period, MAX_SEASONS) if period else 0
        same_phase = lags + (ahead % max(period, 1))[:, None] - period * np.arange(1, self.seasons + 1)
        positions = np.c_[ahead / horizon, np.log1p(ahead) / np.log1p(horizon)] * 2 - 1
        # A step's calendar follows from the origin's, so that an exported model needs no other.
        weekly: list[Cycle] = [cycle for cycle in cycles if cycle in ("hour", "weekday")]
        hours = [np.arange(CYCLE_INPUTS[one]) * {"hour": 1, "weekday": 24}.get(one, 0) for one in cycles]
        # One origin for each hour of the week. Without an hour cycle only the midnights are looked up, and
        # each is moved to the end of its day, so that it lies after that day's row whatever its time of day.
        origins = MONDAY + 3600 * np.arange(168) + (0 if "hour" in cycles else DAY - 1)
        times = (
            np.stack([clock.after(time, horizon) for time in origins]) if weekly else np.zeros((168, horizon))
        )
        # With a shift of a tenth of a day, no midnight lies halfway between two of these.
        days = np.arange(366) + 0.1
        angles = 2 * np.pi * days[:, None] * DAY / YEAR * 2 ** np.arange(harmonics)
        is_yearly = np.repeat([one == "year" for one in cycles], [CYCLE_INPUTS[one] for one in cycles])
        constants = {
            "same_phase": same_phase,
            "positions": positions,
            "hours_of_week": np.concatenate([np.zeros(0), *hours]),
            "week": ((times - MONDAY) // 3600 % 168).astype(np.int64),
            "week_inputs": calendar(MONDAY + 3600.0 * np.arange(168), weekly),
            "days_of_year": (calendar(days * DAY, cycles) * is_yearly).T,
            "days_ahead": np.round((ahead + 1) * clock.length / DAY * bool(harmonics)).astype(np.int64),
            "year_inputs": np.c_[np.sin(angles), np.cos(angles)],
        }
        for name, constant in constants.items():
            self.register_buffer(name, torch.from_numpy(constant), persistent=False)

    def calendar(self, origin: Tensor, steps: Tensor) -> Tensor:
        """Return `[windows, n, inputs]` for `steps` `[windows, n]`, from the calendar of the `origin`."""
        hour = (origin * self.hours_of_week).sum(1).round().long().clamp(0, 167)
        return self.week_inputs[self.week[hour[:, None], steps]]

    def time_of_year(self, origin: Tensor, steps: Tensor) -> Tensor:
        """Return `[windows, n, 2 * harmonics]`, for the same arguments as `calendar`."""
        # Under mixed precision, eight bits could not tell neighbouring days apart.
        with torch.autocast(origin.device.type, enabled=False):
            day = (origin @ self.days_of_year).argmax(1)
        # Leap years are ignored ahead of the origin, which is off by a day at most.
        return self.year_inputs[(day[:, None] + self.days_ahead[steps]) % 365]

    def seasonal(self, past: Tensor, steps: Tensor) -> Tensor:
        """Return `past`, `[windows, lags, k]`, whole seasons before each step: `[windows, n, seasons, k]`."""
        rows = self.same_phase[steps]
        found = past.gather(1, rows.flatten(1)[..., None].expand(-1, -1, past.shape[2]))
        return found.unflatten(1, (steps.shape[1], self.seasons))

    def known_views(self, past: Tensor, future: Tensor) -> Tensor:
        """Return `[windows, horizon, KNOWN_VIEWS * known]`, from all channels' past and the known future.

        No step reads a later one, so a forecast does not depend on how many rows follow it.
        """
        origin = past[:, -1:, self.known]
        earlier = past[:, self.same_phase[:, 0]] if self.seasons else past.mean(1, keepdim=True)
        before = torch.cat([origin, future[:, :-1]], 1)
        return torch.cat(
            [future, before, *(x.expand_as(future) for x in (origin, earlier[..., self.known]))], 2
        )
