"""The paths X(t) that control a differential equation."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from nnode.cde.coefficients import default_times
from nnode.errors import UsageError


class InterpolationBase(nn.Module, ABC):
    """The interface of a path with values [..., channels]."""

    @property
    @abstractmethod
    def grid_points(self) -> Tensor:
        """[knots]: the times at which it may have a kink."""

    @property
    @abstractmethod
    def interval(self) -> Tensor:
        """[2]: its first and last time."""

    @abstractmethod
    def evaluate(self, t: Any) -> Any:
        """Return X as [..., *t.shape, channels]."""

    @abstractmethod
    def derivative(self, t: Any) -> Any:
        """Return dX/dt as [..., *t.shape, channels]."""


class PiecewisePolynomial(InterpolationBase):
    """A path that is a polynomial between each two knots, and continues its outer pieces beyond them.

    Args:
        values: [..., pieces, channels], at the start of each piece.
        slopes: [..., pieces, powers, channels]: dX/dt, in powers of the time since that start.
        knots: [pieces + 1], the increasing times.
    """

    values: Tensor
    slopes: Tensor
    knots: Tensor

    def __init__(self, values: Tensor, slopes: Tensor, knots: Tensor) -> None:
        super().__init__()
        for name, tensor in (("values", values), ("slopes", slopes), ("knots", knots)):
            self.register_buffer(name, tensor)

    @property
    def grid_points(self) -> Tensor:
        return self.knots

    @property
    def interval(self) -> Tensor:
        return torch.stack([self.knots[0], self.knots[-1]])

    def _locate(self, t: Any) -> tuple[Tensor, Tensor]:
        """The piece that each time lies in, a knot in the one before it, and the time since its start."""
        t = torch.as_tensor(t, dtype=self.values.dtype, device=self.values.device)
        piece = torch.bucketize(t.detach().contiguous(), self.knots[1:-1].detach())
        return piece, (t - self.knots[piece]).to(t.dtype)[..., None]

    def evaluate(self, t: Any) -> Tensor:
        piece, elapsed = self._locate(t)
        total: Any = 0
        for power, coefficient in reversed(list(enumerate(self.slopes[..., piece, :, :].unbind(-2), 1))):
            total = (total + coefficient / power) * elapsed
        return self.values[..., piece, :] + total

    def derivative(self, t: Any) -> Tensor:
        piece, elapsed = self._locate(t)
        *lower, total = self.slopes[..., piece, :, :].unbind(-2)
        for coefficient in reversed(lower):
            total = total * elapsed + coefficient
        return total


def _knots(t: Tensor | None, count: int, like: Tensor) -> Tensor:
    if t is not None and t.shape != (count,):
        raise UsageError(f"These coefficients need {count} times, not {list(t.shape)}.")
    if t is not None and not t.diff().gt(0).all():
        raise UsageError("The times of a path must increase.")
    return default_times(count, like) if t is None else t


class LinearInterpolation(PiecewisePolynomial):
    """The path that is linear between samples.

    Args:
        coeffs: [..., length, channels], from `linear_interpolation_coeffs`.
        t: [length], the times that were given to that function. Default 0, 1, 2, ...
    """

    def __init__(self, coeffs: Tensor, t: Tensor | None = None) -> None:
        knots = _knots(t, coeffs.shape[-2], coeffs)
        slopes = coeffs.diff(dim=-2) / knots.diff().to(coeffs)[:, None]
        super().__init__(coeffs[..., :-1, :], slopes[..., None, :], knots)


class CubicSpline(PiecewisePolynomial):
    """The path that is cubic between samples.

    Args:
        coeffs: [..., length − 1, 4·channels], from `natural_cubic_coeffs` or
            `hermite_cubic_coefficients_with_backward_differences`.
        t: [length], the times that were given to that function. Default 0, 1, 2, ...
    """

    def __init__(self, coeffs: Tensor, t: Tensor | None = None) -> None:
        if coeffs.ndim < 2 or coeffs.shape[-1] % 4:
            raise UsageError(
                f"A cubic's coefficients are [..., pieces, 4·channels], not {list(coeffs.shape)}."
            )
        parts = coeffs.unflatten(-1, (4, -1))
        super().__init__(parts[..., 0, :], parts[..., 1:, :], _knots(t, coeffs.shape[-2] + 1, coeffs))


class TupleControl(InterpolationBase):
    """Several `controls` over one interval, one for each member of a tuple state."""

    def __init__(self, *controls: InterpolationBase) -> None:
        super().__init__()
        if not controls or not all(x.interval.equal(controls[0].interval) for x in controls):
            raise UsageError("TupleControl needs one or more controls, all over the same interval.")
        self.controls: Any = nn.ModuleList(controls)

    @property
    def grid_points(self) -> Tensor:
        first, *others = (control.grid_points for control in self.controls)
        return first if all(map(first.equal, others)) else torch.cat([first, *others]).detach().unique()

    @property
    def interval(self) -> Tensor:
        return self.controls[0].interval

    def evaluate(self, t: Any) -> tuple[Tensor, ...]:
        return tuple(control.evaluate(t) for control in self.controls)

    def derivative(self, t: Any) -> tuple[Tensor, ...]:
        return tuple(control.derivative(t) for control in self.controls)
