"""The sizes of a window, and its arrangement into the samples that the model reads."""

from dataclasses import dataclass

import torch
from torch import Tensor

MAX_TARGET_REGRESSORS = 1024
"""With `MAX_OTHER_REGRESSORS`, bounds the linear forecast's inputs: fitting it costs their cube."""
MAX_OTHER_REGRESSORS = 256
ROUNDING, FAR_ORIGIN = 1e-4, 100.0
"""In units of a target's mean: how far below 0 a value counts as negative, and where `root_origins` moves."""


@dataclass(frozen=True)
class WindowShape:
    """The sizes of a window, and how it is arranged into samples for the model.

    A window is one sample that forecasts all targets or, if `separate`, one sample for each target (channel
    independence). A target's sample holds its own past and the channels that are not targets.
    """

    lags: int
    horizon: int
    targets: int
    seen: tuple[int, ...]
    """The positions of the targets whose past is among the features."""
    others: int
    """The number of channels that are not targets."""
    calendar: int
    """The number of calendar inputs."""
    separate: bool
    season: int = 0
    """The rows in the longest season that is shorter than the window, or 0."""
    roots: bool = False
    """Whether the linear forecast works on the square roots of the targets."""

    @property
    def read_targets(self) -> int:
        """The number of targets whose past one sample holds."""
        return 1 if self.separate else len(self.seen)

    @property
    def outputs(self) -> int:
        """The number of values that are forecast from one sample."""
        return self.horizon * (1 if self.separate else self.targets)

    @property
    def linear_lags(self) -> tuple[int, int]:
        """How many of the latest lags the linear forecast reads: of the targets, and of the others."""
        target_lags = max(MAX_TARGET_REGRESSORS // max(self.read_targets, 1), 1)
        return min(self.lags, target_lags), min(self.lags, MAX_OTHER_REGRESSORS // max(self.others, 1))

    @property
    def linear_inputs(self) -> int:
        """The number of regressors of the linear forecast, without its constant."""
        target_lags, other_lags = self.linear_lags
        return target_lags * self.read_targets + self.calendar + other_lags * self.others

    def samples(self, past: Tensor, calendar: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Split `past`, `[windows, lags, channels]`, and `calendar`, `[windows, calendar]`, into samples.

        Returns `[samples, lags, read_targets]`, `[samples, calendar]` and `[samples, lags, others]`.
        """
        target_past, others = past[..., : self.targets], past[..., self.targets :]
        if not self.separate:
            return (
                target_past if len(self.seen) == self.targets else target_past[..., list(self.seen)],
                calendar,
                others,
            )
        return self.by_sample(target_past), self.for_each_sample(calendar), self.for_each_sample(others)

    def regressors(self, target_past: Tensor, calendar: Tensor, others: Tensor) -> Tensor:
        """Return the linear forecast's inputs, `[samples, linear_inputs]`, from what `samples` returns."""
        targets_from, others_from = (self.lags - lags for lags in self.linear_lags)
        return torch.cat(
            [target_past[:, targets_from:].flatten(1), calendar, others[:, others_from:].flatten(1)], 1
        )

    def root_origins(self, past: Tensor, zeros: Tensor) -> Tensor:
        """Return `[windows, 1, targets]`: where to measure the roots from, which is usually `zeros`.

        A target that has turned negative in a window of `past` does not vary in proportion to its level, and
        its root is steep there. Its origin moves so far away that the root is a straight line.
        """
        if not self.roots:
            return zeros
        is_negative = (past[..., : self.targets] / zeros).amax(1, keepdim=True) > 1 + ROUNDING
        return torch.where(is_negative, FAR_ORIGIN * zeros, zeros)

    def to_roots(self, values: Tensor, zeros: Tensor) -> Tensor:
        """Return standardised `[windows, rows, channels]` with the square root of each target, if `roots`.

        The root is measured from the target's zero, which is in `zeros`, `[windows, 1, targets]`. It keeps
        its sign, and is shifted and scaled to have the value 0 and the slope 1 at the target's mean. So it
        is about standardised too.
        """
        if not self.roots:
            return values
        ratios = 1 - values[..., : self.targets] / zeros
        return torch.cat(
            [2 * zeros * (1 - ratios.sign() * ratios.abs().sqrt()), values[..., self.targets :]], -1
        )

    def from_roots(self, roots: Tensor, zeros: Tensor) -> Tensor:
        """Undo `to_roots` on `[..., windows, rows, targets]`."""
        if not self.roots:
            return roots
        roots = 1 - roots / (2 * zeros)
        return zeros * (1 - roots * roots.abs())

    def split(self, rows: Tensor) -> Tensor:
        """Rearrange `[windows, rows, targets]` into one flat row for each sample."""
        return rows.transpose(1, 2).flatten(0, 1) if self.separate else rows.flatten(1)

    def join(self, outputs: Tensor) -> Tensor:
        """Rearrange `[samples, outputs]` into `[windows, horizon, targets]`."""
        if self.separate:
            return outputs.reshape(-1, self.targets, self.horizon).transpose(1, 2)
        return outputs.reshape(-1, self.horizon, self.targets)

    def for_each_sample(self, shared: Tensor) -> Tensor:
        """Repeat `[windows, ...]` for each of a window's samples."""
        if not self.separate:
            return shared
        return shared.unsqueeze(1).expand(-1, self.targets, *shared.shape[1:]).flatten(0, 1)

    def by_sample(self, values: Tensor) -> Tensor:
        """Rearrange `[windows, n, targets]` into `[samples, n, the targets of one sample]`."""
        return self.split(values).unsqueeze(2) if self.separate else values

    def by_window(self, values: Tensor) -> Tensor:
        """Undo `by_sample`."""
        return values.reshape(-1, self.targets, values.shape[1]).transpose(1, 2) if self.separate else values
