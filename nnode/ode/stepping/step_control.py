"""Step size control: which step each row tries, whether it is accepted, and when the row ends.

The initial step size, the error test and the stiffness test follow Hairer, Nørsett and Wanner, Solving
Ordinary Differential Equations I and II.

These methods also run as plain Python, so none of them may divide by zero or overflow a power.
"""

import math

from nnode.compiler.native.struct import entry, struct
from nnode.ode.stepping.clock import (
    BINS,
    ERROR_SIZE,
    EVENT_VALUE,
    INNER_EVENT_VALUE,
    MOTION,
    SLOPE_SIZE,
    STATE_SIZE,
    Clock,
    quotient,
)
from nnode.ode.stepping.rows import EVENT, EXHAUSTED, FINISHED, NOT_FINITE, RUNNING, UNDERFLOW

_MAX_REJECTIONS_IN_A_ROW = 80
_MAX_NEWTON_ITERATIONS = 10
_NEWTON_TOLERANCE = 0.02
"""The size of a last correction, in tolerances."""
_STABILITY_LIMIT = 3.0
"""Just inside the largest h·|λ| at which the fifth-order methods are stable."""
_STIFFNESS_VOTES = 6
_STEPS_BEFORE_STIFFNESS_TEST, _STIFFNESS_TEST_INTERVAL = 40, 4
_FIRST_STEP_WITH_EVENT = 0.01
"""As a share of the step that suits the state, which says nothing of how fast the event function changes."""
_TANGENT_MARGIN = 0.001
"""The part by which a step ends short of, or past, the zero of the event function's tangent."""
_JUST_LEFT_ZERO = 0.001
"""An event function that begins a step below this part of its final value has only just left zero."""
_HOPELESS_FACTOR, _STEPS_BEFORE_HOPELESS = 20.0, 1000
"""A stiff row fails early if, at its present step size, it would need this many times its budget."""


@struct
class StepControl(Clock):
    # The initial step size.

    @entry
    def initialise(self) -> int:
        """Put the rows, which hold zeros, at the start. Returns how many have any span to solve."""
        self.running = self.needs_first_slope = self.trials = 0
        for index in range(self.count):
            row = self.rows[index]
            row.t = row.t_end = row.t_reached = self.stop_time(index, 0)
            self.cover_outputs(index)
            row.first_output = row.end_output
            row.status = RUNNING if self.stop_time(index, 1) > row.t else FINISHED
            self.running += row.status == RUNNING
            self.set_stage_times(index)
            # A step size of 1 makes the measured h·k the slope itself.
            row.dt, row.dt_next, row.t_beyond = 1.0, self.first_step, -math.inf
            self.enter_interval(index)
        return self.running

    @entry
    def propose_euler_step(self) -> None:
        """From the sizes of the state and of its slope, a trial step that moves the state by about 1%."""
        for index in range(self.count):
            row = self.rows[index]
            row.dt = 0.0
            if row.status == RUNNING:
                span = self.stop_time(index, 1) - row.t
                state = self.measurement(index, STATE_SIZE)
                slope = self.measurement(index, SLOPE_SIZE)
                known = 1e-5 < state < math.inf and 1e-5 < slope < math.inf
                trial = 0.01 * state / slope if known else 1e-5 * (span if span < math.inf else 1.0)
                row.dt_next = 200 * trial
                row.dt = min(trial / self.fractions[1], span)
            row.t_end = row.t + row.dt
            self.set_stage_times(index)

    @entry
    def choose_initial_step(self) -> None:
        """The first step, supposing that each derivative exceeds the last as the second does the first.

        Unlike the textbook's rule, this one does not depend on the unit of time.
        """
        allowance = math.exp(0.5 * self.order)
        for index in range(self.count):
            row = self.rows[index]
            first = self.measurement(index, SLOPE_SIZE)
            second = quotient(self.measurement(index, ERROR_SIZE), self.fractions[1] * row.dt * row.dt)
            if row.status == RUNNING and second > 0:
                rate, smooth = quotient(second, first), 0.0
                if 0 < rate < math.inf:
                    smooth = (allowance * rate / first) ** (1 / self.order) / rate
                row.dt_next = min(row.dt_next, max(smooth, 1 / math.sqrt(second), 1e-6 * row.dt_next))
            row.dt_next *= _FIRST_STEP_WITH_EVENT if self.has_event else 1.0

    # One step.

    @entry
    def propose(self) -> None:
        """Choose each row's next step."""
        self.trials += 1
        is_due = self.trials > _STEPS_BEFORE_STIFFNESS_TEST and self.trials % _STIFFNESS_TEST_INTERVAL == 0
        self.tests_stiffness = self.detects_stiffness and is_due
        for index in range(self.count):
            row = self.rows[index]
            if self.trials == 1:
                row.value_before = self.measurement(index, EVENT_VALUE)
            row.dt, row.t_end = 0.0, row.t
            row.accept = row.ends_on_stop = row.next_status = row.diverged = 0
            if row.status == RUNNING:
                self.propose_for_row(index)
            if self.needs_stage_times:
                self.set_stage_times(index)

    def propose_for_row(self, index: int) -> None:
        row = self.rows[index]
        stop = self.stop_time(index, row.interval + 1)
        dt, left = max(min(row.dt_next, self.max_step), self.min_step), stop - row.t
        if not self.adaptive:
            dt = left if left < 1.5 * dt else dt
        elif row.rejected_in_a_row or (self.first_step and not row.accepted):
            dt = min(dt, left)
        elif left <= min(dt if self.has_event else 1.1 * dt, self.max_step):
            dt = left
        elif 2 * self.min_step < left < 2 * dt:
            dt = left / 2  # two even steps, and not a long one and a sliver
        if row.t_beyond > row.t:
            dt = min(
                dt, max((row.t_beyond - row.t) * self.event_fraction(index), self.event_resolution(index))
            )
        row.ends_on_stop = dt >= left or row.t + dt >= stop
        row.dt = left if row.ends_on_stop else dt
        row.t_end = stop if row.ends_on_stop else row.t + dt
        if row.resting and self.skips_a_sample(index):
            row.t_end, row.ends_on_stop = self.sample_time(index, row.next_sample), 0
            row.dt = row.t_end - row.t

    @entry
    def newton_continues(self) -> int:
        """Whether any row needs another Newton iteration, given the size of its last correction."""
        self.newton_iteration += 1
        again = False
        for index in range(self.count):
            row, correction = self.rows[index], self.measurement(index, ERROR_SIZE)
            if row.dt and not row.diverged and not correction <= _NEWTON_TOLERANCE:
                grows = self.newton_iteration > 2 and correction > row.last_correction
                row.diverged = (
                    grows or self.newton_iteration == _MAX_NEWTON_ITERATIONS or math.isnan(correction)
                )
                again = again or not row.diverged
            row.last_correction = correction
        if not again:
            self.newton_iteration = 0
        return again

    @entry
    def accept_or_reject(self) -> int:
        """Decide on each row's step. Returns how many are accepted."""
        # A NaN in one row's activations would reach the gradient that all share, so then no row takes the
        # step.
        all_finite = True
        for index in range(self.count if self.adaptive or self.checks_finiteness else 0):
            row = self.rows[index]
            is_finite = self.measurement(index, ERROR_SIZE) < math.inf
            if row.status == RUNNING and (row.diverged or not is_finite):
                self.reject(index, self.min_shrinkage, UNDERFLOW if is_finite else NOT_FINITE)
                all_finite = False
        accepted = 0
        for index in range(self.count if all_finite else 0):
            row = self.rows[index]
            if row.status == RUNNING:
                row.accept = not self.adaptive or self.passes_error_test(index)
                if row.accept and self.inner_event_stage:
                    self.follow_event(index)
                if row.accept and self.has_event:
                    self.bracket_event(index)
                if row.accept:
                    self.count_accepted_step(index)
                accepted += row.accept
        return accepted

    def reject(self, index: int, factor: float, failure: int) -> None:
        """Shrink the step by `factor`, or end the row with `failure` if it cannot shrink."""
        row = self.rows[index]
        row.rejected += 1
        row.rejected_in_a_row += 1
        row.dt_next = row.dt * factor
        too_short = row.t + row.dt_next == row.t or row.dt <= self.min_step
        if too_short or row.rejected_in_a_row > _MAX_REJECTIONS_IN_A_ROW or not self.adaptive:
            row.next_status = failure

    def passes_error_test(self, index: int) -> bool:
        row, error_ratio = self.rows[index], self.measurement(index, ERROR_SIZE)
        factor = max(self.safety * max(error_ratio, 1e-100) ** (-1 / self.order), self.min_shrinkage)
        if error_ratio > 1 and row.dt > self.min_step:
            self.reject(index, min(factor, 0.9), UNDERFLOW)
            return False
        if self.sample_count:
            # A row at rest has no error to warn it of an input to come, so it must look at each sample time.
            motion = self.measurement(index, MOTION) * max(row.dt_next, row.dt)
            row.resting = motion < self.rest_motion * row.dt
            if row.resting and self.skips_a_sample(index):
                row.rejected += 1
                return False
            self.add_to_profile(index)
        row.error_ratio = error_ratio
        # A step that a stop cut short is no reason for a short one after it.
        longest = max(row.dt * (1.0 if row.rejected_in_a_row else self.max_growth), row.dt_next)
        row.dt_next = min(row.dt * factor, longest)
        if self.tests_stiffness:  # the quotient of the two sizes estimates h·|λ|
            limited = self.measurement(index, SLOPE_SIZE) > _STABILITY_LIMIT * self.measurement(
                index, STATE_SIZE
            )
            row.stiffness_votes = row.stiffness_votes + 1 if limited else row.stiffness_votes // 2
            row.stiff = row.stiff or row.stiffness_votes >= _STIFFNESS_VOTES
        return True

    def skips_a_sample(self, index: int) -> bool:
        row = self.rows[index]
        return row.t + self.min_step < self.sample_time(index, row.next_sample) < row.t_end

    def add_to_profile(self, index: int) -> None:
        """Note an accurate step in `step_profile`, where it counts towards each bin by the part that lies
        there."""
        row, start = self.rows[index], self.outputs[0]
        width = (self.outputs[self.output_count - 1] - start) / BINS
        if self.output_stride or not 0 < width < math.inf:
            return
        low, high = (row.t - start) / width, (row.t_end - start) / width
        for part in range(int(low), min(int(high) + 1, BINS) if high > low else 0):
            if row.resting:
                self.step_profile[BINS + part] = max(self.step_profile[BINS + part], high - low)
            else:
                share = (min(high, part + 1.0) - max(low, float(part))) / (high - low)
                row.bin, row.steps_in_bin = part, share + (row.steps_in_bin if row.bin == part else 0.0)
                self.step_profile[part] = max(self.step_profile[part], row.steps_in_bin)

    def count_accepted_step(self, index: int) -> None:
        row = self.rows[index]
        self.cover_outputs(index)
        row.accepted += 1
        row.rejected_in_a_row = 0
        reached_output = row.ends_on_stop or row.end_output > row.first_output
        row.steps_since_output = 0 if reached_output else row.steps_since_output + 1
        if row.next_status:
            return
        if row.ends_on_stop and math.isnan(self.stop_time(index, row.interval + 2)):
            row.next_status = FINISHED
        elif row.t_end == row.t:
            row.next_status = UNDERFLOW
        elif row.steps_since_output >= self.max_steps:
            row.next_status = EXHAUSTED
        elif row.steps_since_output > _STEPS_BEFORE_HOPELESS and row.stiffness_votes >= _STIFFNESS_VOTES:
            needed = (self.output_time(index, row.end_output) - row.t_end) / row.dt
            row.next_status = EXHAUSTED if _HOPELESS_FACTOR * self.max_steps < needed < math.inf else RUNNING

    @entry
    def advance(self) -> int:
        """Move the rows past the step. Returns how many ended with it."""
        ended = accepted = repeating = self.needs_first_slope = 0
        for index in range(self.count):
            row = self.rows[index]
            accepted += row.accept
            repeating += row.status == RUNNING and not row.accept
            if row.accept:
                row.t = row.t_reached = row.t_end
                row.first_output = row.end_output
                row.interval += row.ends_on_stop
                self.needs_first_slope |= not self.reuses_last_stage or (
                    row.ends_on_stop and self.jumps_at_stops
                )
                if row.ends_on_stop:
                    self.enter_interval(index)
            if row.next_status:
                # It waits at its start, where the field is known to be finite.
                row.status = row.next_status
                row.t = self.stop_time(index, 0)
                row.interval = 0
                ended += 1
                self.running -= 1
                if row.status >= NOT_FINITE:
                    self.needs_first_slope = 1
                    self.running *= self.flags_failures
        # The last evaluation serves as the next step's first only if it does so for all rows.
        self.needs_first_slope |= accepted > 0 and repeating > 0
        return ended

    # Events.

    def follow_event(self, index: int) -> None:
        """Keep the steps so short that the event function cannot cross zero and come back within one.

        The error test does not do that: the flight of a ball is a parabola, so its steps have no error and
        grow tenfold each. The event function is modelled by the parabola through its values at both ends and
        at one stage, before + (after − before)·x − curvature·x·(1 − x), for x from 0 to 1.
        """
        row, fraction = self.rows[index], self.fractions[self.inner_event_stage]
        before, after = row.value_before, self.measurement(index, EVENT_VALUE)
        if math.isnan(after) and not math.isnan(
            before
        ):  # as the square root of a level that has fallen past 0
            row.accept = 0
            self.reject(index, self.min_shrinkage, NOT_FINITE)
        if row.t_beyond > row.t or not (before >= 0 and after > 0):
            return  # a crossing is known already
        chord = before + (after - before) * fraction
        curvature = (chord - self.measurement(index, INNER_EVENT_VALUE)) / (fraction * (1 - fraction))
        # The model holds while it bends by well under the distance from zero, so steps grow no further.
        growth = max(0.5 * math.sqrt(quotient(max(before, after), abs(curvature))), 1.0)
        end_slope = after - before + curvature
        if end_slope < 0:
            # A convex function stays above its tangent, so a step to the tangent's zero jumps no dip, however
            # narrow. It ends just short of that zero, or just past it once it is near.
            to_zero = after / -end_slope
            margin = _TANGENT_MARGIN if to_zero < 10 * _TANGENT_MARGIN else -_TANGENT_MARGIN
            growth = min(growth, to_zero * (1 + margin))
        shortest = max(self.min_step, 4 * self.epsilon * abs(row.t_end))
        row.dt_next = min(row.dt_next, max(row.dt * growth, shortest))
        # Where the function has only just left zero, as t³ does, the parabola dips and it does not.
        if before > _JUST_LEFT_ZERO * after and curvature > abs(after - before):
            lowest_at = 0.5 - 0.5 * (after - before) / curvature
            lowest = before - curvature * lowest_at * lowest_at
            if lowest <= 0 and row.dt > shortest:
                row.accept = 0
                row.rejected += 1
                row.rejected_in_a_row += 1
                row.dt_next = row.dt * min(max(lowest_at, 0.1), 0.9)

    def bracket_event(self, index: int) -> None:
        """Close in on an event by the Illinois method, so that the last step ends on it."""
        row, value = self.rows[index], self.measurement(index, EVENT_VALUE)
        if not value <= 0:
            row.value_beyond *= 0.5 if row.last_side < 0 else 1.0
            row.value_before, row.last_side = value, -1
            row.brackets_lost += row.t < row.t_beyond <= row.t_end
            return
        row.value_before *= 0.5 if row.last_side > 0 else 1.0
        row.t_beyond, row.value_beyond, row.last_side = row.t_end, value, 1
        overshoot = (1 - self.event_fraction(index)) * row.dt
        if overshoot <= self.event_resolution(index) or row.rejected_in_a_row > _MAX_REJECTIONS_IN_A_ROW:
            row.next_status = EVENT
        else:
            row.accept = 0
            row.rejected_in_a_row += 1

    def event_fraction(self, index: int) -> float:
        """The fraction of the bracket at which the event is expected."""
        row = self.rows[index]
        fraction = quotient(row.value_before, row.value_before - row.value_beyond)
        return fraction if 0 < fraction <= 1 else 0.5

    def event_resolution(self, index: int) -> float:
        """Steps too short to change the rounded state lose the bracket, so each loss asks for less
        precision."""
        row = self.rows[index]
        finest = max(self.epsilon * (row.t_beyond - self.stop_time(index, 0)), 2.3e-16 * abs(row.t_beyond))
        return finest * (2 << min(2 * row.brackets_lost, 40))
