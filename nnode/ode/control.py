"""Step control: which step each row tries, whether it stands, and when the row ends.

The first step, the error test and the stiffness test follow Hairer, Nørsett and Wanner, Solving Ordinary
Differential Equations I and II. Both executors run the compiled form of these methods.

The gradient is that of the steps taken, so they must also suit a small disturbance of the state. A state at
or near rest has no error whatever the step. There the controller turns wary, and asks how fast the field
changes.
"""

import math
from typing import Annotated, Any

from nnode.ode.clock import EVENT, EXHAUSTED, FINISHED, NOT_FINITE, RUNNING, STIFF_VOTES, UNDERFLOW, Clock
from nnode.ode.native.struct import Doubles, Struct, entry, inlined, struct

_LONGEST_STREAK = 80
_NEWTON_ITERATIONS = 10
_NEWTON_TOLERANCE = 0.02
_BLIND_ERROR, _TELLING_ERROR = 1e-4, 0.03
_STEPS_AT_REST, _MOST_WARY_STEPS = 32, 20_000
_STABILITY_EDGE = 3.0
"""Just inside the largest h·|λ| that the fifth-order methods bear."""
RELATIVE_DISTURBANCE = 1e-3


@inlined
def disturbance(feature: Any) -> Any:
    """Uneven, so that it stirs every mode, and positive, so that it suits a state that must be."""
    return 1 - 0.9 * (0.6180339887 * feature % 1)


@struct
class Control(Struct):
    TITLE = "the step controller"
    SOURCES = ("clock.py", "control.py")

    # The method.
    stages: int
    order: int
    adaptive: int
    implicit: int
    reuses: int
    senses_stiffness: int
    fractions: Doubles
    # The schedule: increasing times, padded with NaN. A stride of 0 gives all rows the same.
    stops: Doubles
    stop_count: int
    stop_stride: int
    outputs: Doubles
    output_count: int
    output_stride: int
    sign: float
    jumps: int
    """Whether the slope may jump at a stop."""
    # The settings.
    substeps: int
    first_step: float
    min_step: float
    max_step: float
    safety: float
    growth: float
    shrinkage: float
    max_steps: int
    checked: int
    """Whether a fixed step that is not finite fails."""
    persists: int
    """Whether the other rows go on after one has failed."""
    watching: int
    timed: int
    phase_slack: float
    """The largest relative change by which a reverse step may restore its phase. See `eager.implicit`."""
    nudge: float
    """How far, relatively, a stage keeps from a stop, so that it sees its own side of a jump."""
    perturbed: int
    precision: float
    guarded: int
    """Whether a gradient may be taken."""
    tolerance: float
    least_disturbance: float
    # The rows in hand.
    clocks: Annotated[Any, Clock]
    count: int
    row: int
    moments: Doubles
    """[stage, clock]: the time that the field gets."""
    running: int
    fresh: int
    """Whether the first stage must be evaluated anew."""
    suspicious: int
    trials: int
    iteration: int

    def stop_time(self, index: int, stop: int) -> float:
        if stop >= self.stop_count:
            return math.nan
        return self.stops[(self.row + index) * self.stop_stride + stop]

    def output_time(self, index: int, output: int) -> float:
        if output >= self.output_count:
            return math.nan
        return self.outputs[(self.row + index) * self.output_stride + output]

    def cover(self, index: int) -> None:
        clock = self.clocks[index]
        while self.output_time(index, clock.last) <= clock.end:
            clock.last += 1

    def enter(self, index: int) -> None:
        """A fixed-step method divides the span to the next stop evenly."""
        clock = self.clocks[index]
        if not self.adaptive:
            clock.wish = self.first_step or (self.stop_time(index, clock.stop + 1) - clock.t) / self.substeps

    def time_stages(self, index: int) -> None:
        clock = self.clocks[index]
        low, high = clock.t, clock.end
        if self.perturbed or (self.jumps and clock.stop and low == self.stop_time(index, clock.stop)):
            low += self.nudge * max(abs(low), 1e-30)
        if clock.h and (self.perturbed or clock.landed):
            high -= self.nudge * max(abs(high), 1e-30)
        for stage in range(self.stages):
            moment = max(min(clock.t + self.fractions[stage] * clock.h, high), low)
            self.moments[stage * self.count + index] = self.sign * moment

    @entry
    def wind(self) -> int:
        """Sets the clocks, which hold zeros, to the start. Returns how many run."""
        self.running = self.fresh = self.trials = 0
        for index in range(self.count):
            clock = self.clocks[index]
            clock.t = clock.end = clock.reached = self.stop_time(index, 0)
            for stop in range(self.stop_count * self.guarded):
                if self.stop_time(index, stop) < math.inf:
                    clock.span = self.stop_time(index, stop) - clock.t
            self.cover(index)
            clock.first = clock.last
            clock.status = RUNNING if self.stop_time(index, 1) > clock.t else FINISHED
            self.running += clock.status == RUNNING
            self.time_stages(index)
            clock.h, clock.wish, clock.far = 1.0, self.first_step, -math.inf
            self.enter(index)
        return self.running

    @entry
    def probe(self) -> int:
        """From the sizes of the state and its slope, a step that moves the state by about 1%."""
        for index in range(self.count):
            clock = self.clocks[index]
            clock.h = 0.0
            if clock.status == RUNNING:
                span = self.stop_time(index, 1) - clock.t
                known = 1e-5 < clock.gap < math.inf and 1e-5 < clock.spread < math.inf
                move = 0.01 * clock.gap / clock.spread if known else 1e-5 * (span if span < math.inf else 1)
                clock.wish = 200 * move
                clock.h = min(move / self.fractions[1], span)
            clock.end = clock.t + clock.h
            self.time_stages(index)
        return 0

    @entry
    def size_up(self) -> int:
        """The first step, if each derivative exceeds the last as the second does the first.

        Unlike the textbook's rule, this one does not depend on the unit of time.
        """
        allowance = math.exp(0.5 * self.order)
        for index in range(self.count):
            clock = self.clocks[index]
            slope, bend = clock.spread, clock.error / (self.fractions[1] * clock.h * clock.h)
            if clock.status == RUNNING and bend > 0:
                rate = bend / slope
                clock.wary = self.guarded and slope * self.tolerance < 0.01 * rate
                smooth = (allowance * rate / slope) ** (1 / self.order) / rate if slope > 0 else 0.0
                clock.wish = min(clock.wish, max(smooth, 1 / math.sqrt(bend), 1e-6 * clock.wish))
        return 0

    @entry
    def propose(self) -> int:
        """Chooses each row's next step."""
        self.trials += 1
        self.suspicious = self.senses_stiffness and self.trials > 40 and self.trials % 4 == 0
        for index in range(self.count):
            clock = self.clocks[index]
            if self.trials == 1:
                clock.near_level = clock.level
            clock.h, clock.end = 0.0, clock.t
            clock.taken = clock.landed = clock.ending = clock.diverged = 0
            if clock.status == RUNNING:
                self.aim(index)
            if self.timed:
                self.time_stages(index)
        return 0

    def aim(self, index: int) -> None:
        clock = self.clocks[index]
        stop = self.stop_time(index, clock.stop + 1)
        h, left = max(min(clock.wish, self.max_step), self.min_step), stop - clock.t
        if not self.adaptive:
            h = left if left < 1.5 * h else h
        elif clock.streak or (self.first_step and not clock.accepted):
            h = min(h, left)
        elif left <= min(1.1 * h, self.max_step):
            h = left
        elif 2 * self.min_step < left < 2 * h:
            h = left / 2
        if clock.far > clock.t:
            h = min(h, max((clock.far - clock.t) * self.crossing(clock), self.resolution(index)))
        clock.landed = h >= left or clock.t + h >= stop
        clock.h, clock.end = (left, stop) if clock.landed else (h, clock.t + h)

    def crossing(self, clock: Any) -> float:
        """The fraction of the bracket at which the event is expected."""
        share = clock.near_level / (clock.near_level - clock.far_level)
        return share if 0 < share <= 1 else 0.5

    def resolution(self, index: int) -> float:
        """Steps too short to change the rounded state lose the bracket, so each loss asks for less."""
        clock = self.clocks[index]
        finest = max(self.precision * (clock.far - self.stop_time(index, 0)), 2.3e-16 * abs(clock.far))
        return finest * (2 << min(2 * clock.losses, 40))

    @entry
    def iterate(self) -> int:
        """Whether Newton's method needs another pass. `error` holds the size of the last correction."""
        self.iteration += 1
        again = False
        for index in range(self.count):
            clock = self.clocks[index]
            if clock.status == RUNNING and not clock.diverged and not clock.error <= _NEWTON_TOLERANCE:
                worse = self.iteration > 2 and clock.error > clock.correction
                clock.diverged = worse or self.iteration == _NEWTON_ITERATIONS or math.isnan(clock.error)
                again = again or not clock.diverged
            clock.correction = clock.error
        if not again:
            self.iteration = 0
        return again

    @entry
    def doubt(self) -> int:
        """Whether any row wants its `rate`."""
        wanted = 0
        for index in range(self.count):
            clock = self.clocks[index]
            if clock.status == RUNNING and clock.error < _BLIND_ERROR:
                clock.wary = 1
            due = not clock.safe or clock.accepted % 8 == 7
            clock.asks = clock.status == RUNNING and clock.wary and due and not self.implicit
            wanted |= clock.asks
        return wanted

    def wary_step(self, index: int) -> float:
        """One for which a disturbance has about the error allowed. A long rest gets somewhat longer ones."""
        clock = self.clocks[index]
        if clock.asks:
            bold = 5.5 * (0.1 * self.tolerance) ** (1 / (self.order + 1))
            longest = min(max(bold, 0.05) * (1 + clock.accepted / 100), 1.5) / clock.rate
            clock.safe = max(longest, clock.span / _MOST_WARY_STEPS) if longest > 0 else math.inf
        safe = clock.safe or math.inf
        # Nothing shows how the field's derivatives by its weights change with time.
        return min(safe, clock.span / _STEPS_AT_REST) if clock.span and not clock.error else safe

    def refuse(self, index: int, factor: float, failure: int) -> None:
        clock = self.clocks[index]
        clock.rejected += 1
        clock.streak += 1
        clock.wish = clock.h * factor
        stuck = clock.t + clock.wish == clock.t or clock.streak > _LONGEST_STREAK or clock.h <= self.min_step
        if stuck or not self.adaptive:
            clock.ending = failure

    @entry
    def judge(self) -> int:
        """Decides on each row's step. Returns how many are taken."""
        # A NaN in one row's activations would reach the shared gradient, so then no row takes the step.
        spoilt = False
        for index in range(self.count if self.adaptive or self.checked else 0):
            clock = self.clocks[index]
            if clock.status == RUNNING and (clock.diverged or not clock.error < math.inf):
                self.refuse(index, self.shrinkage, UNDERFLOW if clock.error < math.inf else NOT_FINITE)
                spoilt = True
        taken = 0
        for index in range(0 if spoilt else self.count):
            clock = self.clocks[index]
            if clock.status == RUNNING:
                clock.taken = not self.adaptive or self.is_accurate(index)
                if clock.taken and self.watching:
                    self.close_in(index)
                if clock.taken:
                    self.take(index)
                taken += clock.taken
        return taken

    def is_accurate(self, index: int) -> bool:
        clock = self.clocks[index]
        factor = max(self.safety * clock.error ** (-1 / self.order), self.shrinkage)
        if clock.error > 1 and clock.h > self.min_step:
            self.refuse(index, min(factor, 0.9), UNDERFLOW)
            return False
        safe = self.wary_step(index) if clock.wary else math.inf
        if clock.h > max(1.5 * safe, self.min_step):
            self.refuse(index, safe / clock.h, UNDERFLOW)
            return False
        if clock.error > _TELLING_ERROR:
            clock.wary, clock.safe, safe = 0, 0.0, math.inf
        # A step that a stop cut short is no reason to be timid after it.
        largest = max(clock.h * (1.0 if clock.streak else self.growth), clock.wish)
        clock.wish = min(clock.h * factor, largest, safe)
        if self.suspicious:
            clock.votes = clock.votes + 1 if clock.spread > _STABILITY_EDGE * clock.gap else clock.votes // 2
            clock.stiff = clock.stiff or clock.votes >= STIFF_VOTES
        return True

    def close_in(self, index: int) -> None:
        """Closes in on an event by the Illinois method, so that the last step ends on it."""
        clock = self.clocks[index]
        if not clock.level <= 0:
            clock.far_level *= 0.5 if clock.side < 0 else 1.0
            clock.near_level, clock.side = clock.level, -1
            clock.losses += clock.t < clock.far <= clock.end
            return
        clock.near_level *= 0.5 if clock.side > 0 else 1.0
        clock.far, clock.far_level, clock.side = clock.end, clock.level, 1
        if (1 - self.crossing(clock)) * clock.h <= self.resolution(index) or clock.streak > _LONGEST_STREAK:
            clock.ending = EVENT
        else:
            clock.taken = 0
            clock.streak += 1

    def take(self, index: int) -> None:
        clock = self.clocks[index]
        self.cover(index)
        clock.accepted += 1
        clock.streak = 0
        # Wary steps have a bound of their own, and a solve must not fail for needing a gradient.
        counted = not (clock.wary and clock.span)
        clock.spent = 0 if clock.landed or clock.last > clock.first else clock.spent + counted
        if clock.ending:
            return
        if clock.landed and math.isnan(self.stop_time(index, clock.stop + 2)):
            clock.ending = FINISHED
        elif clock.end == clock.t:
            clock.ending = UNDERFLOW
        elif clock.spent >= self.max_steps:
            clock.ending = EXHAUSTED
        elif clock.spent > 1000 and clock.votes >= STIFF_VOTES:
            needed = (self.output_time(index, clock.last) - clock.end) / clock.h
            clock.ending = EXHAUSTED if 20.0 * self.max_steps < needed < math.inf else RUNNING

    @entry
    def move(self) -> int:
        """Moves the clocks past the step. Returns how many rows ended with it."""
        ended = self.fresh = 0
        for index in range(self.count):
            clock = self.clocks[index]
            if clock.taken:
                clock.t = clock.reached = clock.end
                clock.first = clock.last
                clock.stop += clock.landed
                self.fresh |= not self.reuses or (clock.landed and self.jumps)
                if clock.landed:
                    self.enter(index)
            if clock.ending:
                # It waits at its start, where the field is known to be finite.
                clock.status, clock.t, clock.stop = clock.ending, self.stop_time(index, 0), 0
                ended += 1
                self.running -= 1
                if clock.status >= NOT_FINITE:
                    self.fresh = 1
                    self.running *= self.persists
        return ended
