"""Brownian motions as objects, so that several solves can follow one sample path."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnode.errors import UsageError
from nnode.ode import noise
from nnode.ode.problem import choice
from nnode.sde.bridge import TICKS, Bridge
from nnode.sde.settings import LEVY_AREA_APPROXIMATIONS


class BaseBrownian(ABC):
    """The interface of a Brownian motion. `sdeint` takes any object that has it.

    Attributes:
        shape: Of one increment. For `sdeint` it is (batch, channels).
        dtype, device: Those of the increments.
        levy_area_approximation: "none", or "space-time" if it can return U, or "davie" or "foster" for A too.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    levy_area_approximation: str

    @abstractmethod
    def __call__(self, ta: Any, tb: Any = None, return_U: bool = False, return_A: bool = False) -> Any:
        """Return the increment W(tb) − W(ta), or a tuple of it and what else is asked for.

        Args:
            ta: The interval's start. Without `tb`, the interval runs from the motion's start to this time.
            tb: Its end. Default None.
            return_U: Whether to add the integral of W − W(ta) over the interval. Default False.
            return_A: Whether to add the Lévy area [*shape, channels]. Default False.
        """

    def size(self) -> tuple[int, ...]:
        """Return `shape`."""
        return self.shape


class BrownianInterval(BaseBrownian):
    """A Brownian motion from t0 to t1, which is sampled at the times asked for, and remembers them.

    Args:
        t0: The start. Default 0.
        t1: The end. Default 1.
        size: The shape of an increment. Default: that of W or H.
        dtype: Default: that of W or H, or else torch's default.
        device: Default: that of W or H, or else the CPU.
        entropy: The seed. Default: one from torch's generator.
        dt, pool_size, cache_size: They tune torchsde's storage, and change nothing here.
        tol: Times are rounded to about this. The default, 0, rounds them to 2⁻³² of the span.
        halfway_tree: Whether the path depends on the seed alone, and not on the queries as well. That takes
            a sample for each halving of the span, down to `tol`. Default False.
        levy_area_approximation: See `BaseBrownian`. Default "none".
        W: The increment over the whole span. Default: sampled.
        H: The space-time Lévy area over the whole span, U/h − W/2. Default: sampled.
    """

    def __init__(
        self,
        t0: Any = 0.0,
        t1: Any = 1.0,
        size: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        entropy: int | None = None,
        dt: Any = None,
        tol: float = 0.0,
        pool_size: int = 8,
        cache_size: int | None = 45,
        halfway_tree: bool = False,
        levy_area_approximation: str = "none",
        W: Tensor | None = None,
        H: Tensor | None = None,
    ) -> None:
        self.t0, self.t1 = float(t0), float(t1)
        if not (self.t0 <= self.t1 and math.isfinite(self.t1 - self.t0) and tol >= 0):
            raise UsageError(f"It needs finite times t0 ≤ t1 and tol ≥ 0, not {t0}, {t1} and {tol}.")
        choice("Lévy area approximation", levy_area_approximation, list(LEVY_AREA_APPROXIMATIONS))
        given = [x for x in (W, H) if x is not None]
        shapes = {tuple(x.shape) for x in given} | (set() if size is None else {tuple(size)})
        if len(shapes) != 1:
            raise UsageError("Give the shape of an increment, as size or through W or H, and only one shape.")
        self.shape = shapes.pop()
        self.dtype = dtype or (given[0].dtype if given else torch.get_default_dtype())
        self.device = torch.device(device or (given[0].device if given else "cpu"))
        self.entropy = noise.new_seed() if entropy is None else int(entropy)
        self.levy_area_approximation, self.dt, self.tol = levy_area_approximation, dt, tol
        self._span = self.t1 - self.t0 or 1.0
        self._ticks_apart = min(2 ** int(math.log2(max(tol / self._span * TICKS, 1))), TICKS)

        def scaled(x: Tensor | None, stream: int, deviation: float) -> Tensor:
            if x is not None:
                return x.detach().to("cpu", torch.float64) / math.sqrt(self._span)
            return (
                deviation
                * noise.standard_normal(
                    noise.keys(self.entropy, stream, np.zeros(1)), self.shape, torch.float64
                )[0]
            )

        end = [scaled(W, noise.INCREMENT, 1.0)]
        if levy_area_approximation != "none":
            end.append(end[0] / 2 + scaled(H, noise.SPACE_TIME_AREA, 12**-0.5))
        self._bridge = Bridge(self.entropy, torch.stack(end), halfway_tree)

    def __call__(self, ta: Any, tb: Any = None, return_U: bool = False, return_A: bool = False) -> Any:
        times = np.array([self.t0, float(ta)] if tb is None else [float(ta), float(tb)])
        if tb is not None and times[0] > times[1]:
            raise UsageError(f"The interval from {ta} to {tb} runs backwards.")
        results = tuple(x[0] for x in self.increments(times, return_U, return_A))
        return results if return_U or return_A else results[0]

    def increments(self, times: np.ndarray, return_U: bool, return_A: bool) -> list[Tensor]:
        """What calls for all intervals between these times would return, each as [intervals, ...]."""
        kind = self.levy_area_approximation
        if (return_U and kind == "none") or (return_A and kind not in ("davie", "foster")):
            raise UsageError(f"That area needs another levy_area_approximation than {kind}.")
        fractions = (times - self.t0) / self._span
        if fractions.min() < -1e-6 or fractions.max() > 1 + 1e-6:
            message = f"The Brownian motion is defined from {self.t0} to {self.t1}, and is constant outside."
            warnings.warn(message, stacklevel=3)
        ticks = (
            np.rint(fractions.clip(0, 1) * (TICKS / self._ticks_apart)).astype(np.int64) * self._ticks_apart
        )
        states = self._bridge.at(ticks) * math.sqrt(self._span)
        increment = states[1:, 0] - states[:-1, 0]
        results = [increment]
        if return_U or return_A:
            h = torch.from_numpy(np.diff(ticks) / TICKS * self._span).view(-1, *[1] * len(self.shape))
            integral = (states[1:, 1] - states[:-1, 1]) * self._span - h * states[:-1, 0]
            results += [integral] * return_U
            if return_A and len(self.shape) < 2:  # one channel encloses no area
                results.append(torch.zeros_like(increment))
            elif return_A:
                keys = noise.keys(self.entropy, noise.LEVY_AREA, ticks[:-1], ticks[1:])
                normal = noise.standard_normal(keys, (*self.shape, self.shape[-1]), torch.float64)
                space_time = (integral / h).nan_to_num(0) - increment / 2
                results.append(noise.levy_area(increment, space_time, h, normal, kind))
        return [x.to(self.device, self.dtype) for x in results]


class _FromPoint(BrownianInterval):
    """A motion that starts at w0. Called with one time, it returns its value there."""

    def __init__(self, t0: Any, t1: Any, w0: Tensor, **settings: Any) -> None:
        super().__init__(t0, t0 + 1 if t1 is None else t1, w0.shape, w0.dtype, w0.device, **settings)
        self.w0 = w0

    def __call__(self, ta: Any, tb: Any = None, return_U: bool = False, return_A: bool = False) -> Any:
        result = super().__call__(ta, tb, return_U, return_A)
        return result + self.w0 if tb is None else result


class BrownianPath(_FromPoint):
    """A `BrownianInterval` from t0 to t0 + 1 that starts at `w0`. `window_size` changes nothing."""

    def __init__(self, t0: Any, w0: Tensor, window_size: int = 8) -> None:
        super().__init__(t0, None, w0)


class BrownianTree(_FromPoint):
    """A `BrownianInterval` with `halfway_tree`, so that its path depends on the seed alone.

    Args:
        t0: The start.
        w0: The value there.
        t1: The end. Default t0 + 1.
        w1: The value there. Default: sampled.
        entropy: The seed. Default: one from torch's generator.
        tol: Times are rounded to about this. Default 1e-6.
        pool_size, cache_depth, safety: They tune torchsde's storage, and change nothing here.
    """

    def __init__(
        self,
        t0: Any,
        w0: Tensor,
        t1: Any = None,
        w1: Tensor | None = None,
        entropy: int | None = None,
        tol: float = 1e-6,
        pool_size: int = 24,
        cache_depth: int = 9,
        safety: float | None = None,
    ) -> None:
        whole = None if w1 is None else w1 - w0
        super().__init__(t0, t1, w0, entropy=entropy, tol=tol, halfway_tree=True, W=whole)


class ReverseBrownian(BaseBrownian):
    """Gives for the interval from ta to tb what `base_brownian` does for that from −tb to −ta."""

    def __init__(self, base_brownian: BaseBrownian) -> None:
        self.base_brownian = base_brownian
        self.shape, self.dtype, self.device = base_brownian.shape, base_brownian.dtype, base_brownian.device
        self.levy_area_approximation = base_brownian.levy_area_approximation

    def __call__(self, ta: Any, tb: Any = None, return_U: bool = False, return_A: bool = False) -> Any:
        return self.base_brownian(-tb, -ta, return_U=return_U, return_A=return_A)


def brownian_interval_like(y: Tensor, t0: Any = 0.0, t1: Any = 1.0, **settings: Any) -> BrownianInterval:
    """A `BrownianInterval` with these settings, whose size, dtype and device are by default those of y."""
    like: dict[str, Any] = {"size": y.shape, "dtype": y.dtype, "device": y.device}
    return BrownianInterval(t0, t1, **like | {k: x for k, x in settings.items() if x is not None})
