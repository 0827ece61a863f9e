"""Error control for the reverse sweep, which completes the step size controller.

These methods also run as plain Python, so none of them may divide by zero or overflow a power.
"""

import math
from pathlib import Path

from nnode.compiler.native.struct import entry, struct
from nnode.ode.stepping.clock import (
    ERROR_SIZE,
    STATE_SIZE,
    quotient,
)
from nnode.ode.stepping.step_control import StepControl

DERIVATIVE_SLACK = 30.0
"""How many tolerances of estimated error a step's derivative may have. The steps were not chosen for it, so
where it is as smooth as the solution its estimate scatters around 1, and the estimate is itself
pessimistic."""
_INFORMATIVE_ERROR = 0.01
"""A step with so many tolerances of error is within a small factor of the longest that the solution
allows."""
_NEGLIGIBLE_ERROR = 1e-6
"""A step with less is at rest."""
_LEAST_TRUST = 1 / DERIVATIVE_SLACK
_TERM_ALLOWANCE = 8.0
"""A term of the gradient is expected to gather about so many steps' worth more of it."""
SUBSTEP_AIM = 0.05
"""Substeps aim at this fraction of the allowed error, which is about what forward steps have."""
_CAUTIOUS_START = 1 / 32
"""See `first_substep`."""


@struct
class Controller(StepControl):
    TITLE = "the step size controller"
    SOURCES = (Path(__file__).parent,)

    @entry
    def select(self, low: float, high: float) -> None:
        """Make each row's step the part of its recorded one between two fractions, with the outputs in
        that part."""
        self.starts_afresh = 0
        for index in range(self.count):
            row, whole = self.rows[index], self.recorded[index]
            if whole.accept and not low and whole.t == self.stop_time(index, whole.interval):
                self.starts_afresh |= whole.interval == 0 or self.jumps_at_stops
            dt = whole.dt if whole.accept else 0.0
            row.t, row.dt = whole.t + low * dt, (high - low) * dt
            row.t_end = whole.t_end if high == 1 and whole.accept else whole.t + high * dt
            row.interval, row.accept, row.diverged = whole.interval, whole.accept, 0
            row.ends_on_stop = whole.ends_on_stop if high == 1 and whole.accept else 0
            row.next_status = whole.next_status if high == 1 and whole.accept else 0
            row.first_output, row.end_output = whole.first_output, whole.end_output
            while (
                low
                and row.first_output < row.end_output
                and self.output_time(index, row.first_output) <= row.t
            ):
                row.first_output += 1
            while (
                row.end_output > row.first_output and self.output_time(index, row.end_output - 1) > row.t_end
            ):
                row.end_output -= 1
            if self.needs_stage_times:
                self.set_stage_times(index)

    @entry
    def cotangent_error(self, power: float, fraction: float) -> float:
        """The worst error of the last pullback, in tolerances. It is infinite if that overflowed.

        `STATE_SIZE` is the size of the cotangent that entered, and `ERROR_SIZE` that of its error, which
        counts relatively, and to the given `power`. `fraction` is the part of the recorded step that was
        pulled back.
        """
        worst = reference = 0.0
        for index in range(self.count):
            row, size = self.rows[index], self.measurement(index, STATE_SIZE)
            if not size < math.inf:
                return 0.0  # the gradient is lost already
            self.largest_cotangents[index] = max(self.largest_cotangents[index], size)
            reference = max(reference, size * row.dt)
            if size:
                allowed = self.cotangent_rtol + self.cotangent_atol * self.largest_cotangents[index] / size
                allowed = max(self.trust(index) * allowed, self.cotangent_floor)
                worst = max(worst, _error_ratio(self.measurement(index, ERROR_SIZE), size, allowed, power))
        return max(worst, self.term_error(power, fraction, reference))

    def trust(self, index: int) -> float:
        """The part of `DERIVATIVE_SLACK` that a row's recorded step gets.

        A step that the solution's error limited is short enough for what the field does, so its derivative is
        roughly right too. One with hardly any error, as at rest, may span many periods of a term that the
        gradient integrates. The error estimate is then a matter of chance, and with slack would often pass.
        """
        if self.may_alias:
            return _LEAST_TRUST
        if index >= self.count:
            return 1.0
        return min(max(self.recorded[index].error_ratio / _INFORMATIVE_ERROR, _LEAST_TRUST), 1.0)

    def recorded_length(self) -> float:
        """That of the longest of the rows' recorded steps."""
        longest = 0.0
        for index in range(self.count):
            longest = max(longest, self.recorded[index].dt if self.recorded[index].accept else 0.0)
        return longest

    @entry
    def first_substep(self, error: float) -> float:
        """The fraction of the recorded step to pull back first, given its error. 1 accepts it as it is.

        A fast term with an amplitude of zero leaves the solution alone, so the steps may span many of its
        periods. The gradient by that amplitude is then aliased, and its error estimate is often small all the
        same. So with `may_alias` the sweep starts with a short substep, and none is over twice the one
        before.
        """
        length = self.recorded_length()
        has_cotangent = False
        for index in range(self.count):
            has_cotangent |= self.largest_cotangents[index] > 0
        if self.may_alias and has_cotangent and self.substep_limit < length:
            return self.substep_limit / length or _CAUTIOUS_START
        return 1.0 if error <= 1 else self.next_substep(1.0, error)

    @entry
    def next_substep(self, fraction: float, error: float) -> float:
        """The fraction of the recorded step to try after one with this error."""
        factor = (SUBSTEP_AIM / max(error, 1e-100)) ** (1 / self.order) if error < math.inf else 0.0
        fraction *= min(max(factor, 0.1), 0.5 if error > 1 else 2.0 if self.may_alias else 5.0)
        self.substep_limit = fraction * self.recorded_length()
        return fraction

    @entry
    def has_resting_row(self) -> int:
        """Whether the recorded step of any row had next to no error, or `may_alias` is set."""
        resting = self.may_alias > 0
        for index in range(self.count):
            resting |= self.rows[index].dt > 0 and self.recorded[index].error_ratio < _NEGLIGIBLE_ERROR
        return resting

    @entry
    def has_inner_output(self) -> int:
        """Whether any row's selected step has an output before its end."""
        inner = False
        for index in range(self.count):
            row = self.rows[index]
            inner |= (
                row.first_output < row.end_output and self.output_time(index, row.first_output) < row.t_end
            )
        return inner

    def term_error(self, power: float, fraction: float, reference: float) -> float:
        """That of the parameters' gradient, an integral over time that the cotangent says nothing about.

        `reference` is the size of the largest cotangent times its step.
        """
        terms, count, lanes = self.terms, self.term_count, max(self.term_lanes, 1)
        worst = best_trust = 0.0
        for n in range(count):
            reference = max(reference, terms[count + n])
        for index in range(0 if self.term_lanes else self.count):
            best_trust = max(best_trust, self.trust(index))
        for term in range(count // lanes):
            # The rows' terms are added up, so each one's error counts against the mean size of them all.
            first, stepping = term * lanes, 0
            size = so_far = total = 0.0
            for n in range(first, first + lanes):
                size += terms[count + n]
                so_far += terms[2 * count + n]
                stepping += terms[count + n] > 0
            size, so_far = size / max(stepping, 1), so_far / max(stepping, 1)
            for lane in range(lanes):
                if terms[first + lane]:
                    trust = self.trust(lane) if self.term_lanes else best_trust
                    allowed = max(trust * (self.cotangent_rtol + self.cotangent_atol), self.cotangent_floor)
                    # A term that vanishes by symmetry is rounding noise, which no step size makes smooth.
                    scale = size + 10 * self.epsilon * reference / allowed
                    expected = so_far + scale * max(trust * _TERM_ALLOWANCE, 1.0) / fraction
                    allowed *= quotient(expected, scale)
                    total += _error_ratio(abs(terms[first + lane]), scale, allowed, power)
            worst = max(worst, total / max(stepping, 1))
        return worst

    @entry
    def accept_terms(self) -> None:
        """Add the sizes of the gradient's terms in this step to those so far."""
        for n in range(self.term_count):
            self.terms[2 * self.term_count + n] += self.terms[self.term_count + n]


def _error_ratio(error: float, size: float, allowed: float, power: float) -> float:
    relative = quotient(error, size)
    if not relative < 1e30:
        return math.inf
    # A power serves to extrapolate to small errors. It must not make light of a large one.
    return (relative if relative > 1 or power == 1 else relative**power) / allowed
