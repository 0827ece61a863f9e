"""The controller's state for one row. Time runs forwards: a solve backwards in time has its times negated."""

from nnode.compiler.native.struct import Struct, struct

RUNNING, FINISHED, EVENT, NOT_FINITE, UNDERFLOW, EXHAUSTED = range(6)
"""A row's status. The last three are failures."""


@struct
class Step(Struct):
    """The step that a row is trying. The reverse sweep keeps one for each step."""

    t: float
    dt: float
    """Zero for a row that has ended."""
    t_end: float
    interval: int
    """The index of the last stop at or before t."""
    first_output: int
    end_output: int
    """The step covers the outputs from `first_output` up to, but not including, this one."""
    accept: int
    ends_on_stop: int
    next_status: int
    error_ratio: float
    """The solution's estimated error in an accepted adaptive step, in tolerances."""


@struct
class Row(Step):
    status: int
    dt_next: float
    """The step size that the error estimate asks for."""
    t_reached: float
    accepted: int
    rejected: int
    rejected_in_a_row: int
    steps_since_output: int
    stiffness_votes: int
    """Rises while stability, and not accuracy, limits the step."""
    stiff: int
    # Newton's method.
    last_correction: float
    diverged: int
    # The bracket around an event, from t to `t_beyond`, and the event function at its ends.
    t_beyond: float
    value_before: float
    value_beyond: float
    last_side: int
    """Which end moved last: -1 the near one, and 1 the far one."""
    brackets_lost: int
    """How often shorter steps reached the far end without crossing."""
    # Rest, in a field that reads t.
    resting: int
    next_sample: int
    """The first of the controller's `sample_times` after t."""
    bin: int
    steps_in_bin: float
