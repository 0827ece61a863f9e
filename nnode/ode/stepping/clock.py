"""The step size controller's state, and the times that it looks up.

These methods also run as plain Python, so none of them may divide by zero or overflow a power.
"""

import math
from typing import Annotated, Any

from nnode.compiler.native.struct import Doubles, Struct, struct
from nnode.ode.stepping.rows import Row, Step

ERROR_SIZE, STATE_SIZE, SLOPE_SIZE, MOTION, EVENT_VALUE, INNER_EVENT_VALUE = range(6)
"""What an executor measures for each row."""
MEASUREMENTS = 6
BINS = 32
"""The span is divided into so many parts, to compare the steps of resting rows with those of the others."""


def quotient(a: float, b: float) -> float:
    """a / b as floating-point arithmetic defines it, where Python would raise."""
    return a / b if b else a * math.inf


@struct
class Clock(Struct):
    """Controls `count` rows, from the row `first_row` of the batch.

    With a count of 1 all rows may share it.
    """

    # The method.
    stages: int
    order: int
    adaptive: int
    implicit: int
    reuses_last_stage: int
    detects_stiffness: int
    fractions: Doubles
    residual_power: float
    # The times, which increase and are padded with NaN. A stride of 0 gives all rows the same.
    stops: Doubles
    stop_count: int
    stop_stride: int
    outputs: Doubles
    output_count: int
    output_stride: int
    sample_times: Doubles
    """Times that a resting row must not step over. There are none if the field does not read t."""
    sample_count: int
    sample_stride: int
    direction: float
    """1, or -1 for a solve backwards in time."""
    # The settings.
    substeps: int
    first_step: float
    min_step: float
    max_step: float
    rest_motion: float
    """A row rests if the step that it could take would move it by fewer tolerances than this."""
    safety: float
    max_growth: float
    min_shrinkage: float
    max_steps: int
    jumps_at_stops: int
    """Whether the slope may jump at a stop."""
    checks_finiteness: int
    """Whether a fixed step fails if it is not finite."""
    flags_failures: int
    """Whether the other rows go on after one has failed."""
    has_event: int
    inner_event_stage: int
    """The stage at which the event function is also measured, to see it dip within a step. 0 for none."""
    needs_stage_times: int
    stop_margin: float
    """How far, relatively, a stage keeps from a stop, so that it sees its own side of a jump."""
    perturbs: int
    """Whether stages keep that margin from both ends of every step."""
    epsilon: float
    keeps_stages: int
    """Whether the steps will be pulled back."""
    unrolls: int
    """Whether autograd will differentiate the executor's own operations."""
    conserves_phase: int
    may_alias: int
    """Whether the gradient may have a fast term that the solution does not show. See `first_substep`."""
    cotangent_rtol: float
    cotangent_atol: float
    """Relative to a row's largest cotangent so far. With both at 0, the reverse sweep has no error
    control."""
    cotangent_floor: float
    """No smaller relative error is asked for."""
    # The rows.
    rows: Annotated[Any, Row]
    count: int
    first_row: int
    stage_times: Doubles
    """[stages, count]: the times that the field gets."""
    measured: Doubles
    """[MEASUREMENTS, count]"""
    step_profile: Doubles
    """[2, BINS]: the most steps that a moving row took in each bin, and the longest step of a resting one."""
    recorded: Annotated[Any, Step]
    """The step that is being pulled back."""
    largest_cotangents: Doubles
    """[count]"""
    terms: Doubles
    """[3, term_count]: for each term of the gradient, its error and its size in this step, and its size
    so far."""
    term_count: int
    term_lanes: int
    """If each row has terms of its own, term n belongs to the row n % term_lanes. Else it is 0."""
    # The progress.
    running: int
    needs_first_slope: int
    trials: int
    tests_stiffness: int
    newton_iteration: int
    substep_limit: float
    """With `may_alias`, the longest that the reverse sweep's next step may be, or at first 0."""
    starts_afresh: int
    """Whether the selected step begins where the state or an input is given, so that any mode may be
    disturbed."""

    def stop_time(self, index: int, stop: int) -> float:
        if stop >= self.stop_count:
            return math.nan
        return self.stops[(self.first_row + index) * self.stop_stride + stop]

    def output_time(self, index: int, output: int) -> float:
        if output >= self.output_count:
            return math.nan
        return self.outputs[(self.first_row + index) * self.output_stride + output]

    def sample_time(self, index: int, sample: int) -> float:
        if sample >= self.sample_count:
            return math.nan
        return self.sample_times[(self.first_row + index) * self.sample_stride + sample]

    def measurement(self, index: int, which: int) -> float:
        return self.measured[which * self.count + index]

    def cover_outputs(self, index: int) -> None:
        row = self.rows[index]
        while self.output_time(index, row.end_output) <= row.t_end:
            row.end_output += 1
        while self.sample_time(index, row.next_sample) <= row.t_end:
            row.next_sample += 1

    def enter_interval(self, index: int) -> None:
        """A fixed-step method divides the span to the next stop evenly."""
        row = self.rows[index]
        if not self.adaptive:
            row.dt_next = self.first_step or (self.stop_time(index, row.interval + 1) - row.t) / self.substeps

    def set_stage_times(self, index: int) -> None:
        row = self.rows[index]
        low, high = row.t, row.t_end
        if self.perturbs or (
            self.jumps_at_stops and row.interval and low == self.stop_time(index, row.interval)
        ):
            low += self.stop_margin * max(abs(low), 1e-30)
        if row.dt and (self.perturbs or row.ends_on_stop):
            high -= self.stop_margin * max(abs(high), 1e-30)
        for stage in range(self.stages):
            time = max(min(row.t + self.fractions[stage] * row.dt, high), low)
            self.stage_times[stage * self.count + index] = self.direction * time
