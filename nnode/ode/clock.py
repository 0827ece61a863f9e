"""Where one row stands in its solve."""

from nnode.ode.native.struct import Struct, struct

RUNNING, FINISHED, EVENT, NOT_FINITE, UNDERFLOW, EXHAUSTED = range(6)
"""A row's status. The last three are failures."""
STIFF_VOTES = 6


@struct
class Clock(Struct):
    """Time runs forwards here. A solve backwards in time has its times negated."""

    t: float
    h: float
    """The step being tried, which is zero for a row that has ended."""
    end: float
    stop: int
    """The stop at or before t."""
    first: int
    last: int
    """The step being tried covers the outputs from `first` up to, not including, `last`."""
    taken: int
    landed: int
    """Whether the step ends on the next stop."""
    ending: int
    """The status that the row gets after this step."""
    # The reverse sweep keeps the fields above for every step.
    status: int
    wish: float
    """The step that the error asks for."""
    reached: float
    accepted: int
    rejected: int
    streak: int
    """Steps refused in a row."""
    spent: int
    """Steps since the last output or stop."""
    votes: int
    """Rises while stability, not accuracy, limits the step."""
    stiff: int
    # What the executor measured.
    error: float
    spread: float
    gap: float
    rate: float
    """How fast the field changes with the state, near the step's start."""
    level: float
    """The event function at the step's end. It is positive before the event."""
    # Steps whose error says nothing of the gradient's.
    span: float
    wary: int
    asks: int
    """Whether `rate` is wanted for this step."""
    safe: float
    """The longest step that follows small disturbances, or 0 if that is not known."""
    # Newton's method.
    correction: float
    diverged: int
    # The bracket around an event.
    near_level: float
    far_level: float
    far: float
    side: int
    losses: int
    """How often shorter steps reached the far end without crossing."""


MARK_BYTES = Clock.status.offset  # type: ignore[attr-defined]
ERROR_SLOT, SPREAD_SLOT, GAP_SLOT, RATE_SLOT, LEVEL_SLOT = (
    getattr(Clock, name).offset // 8 for name in ("error", "spread", "gap", "rate", "level")
)
"""Where an executor writes a measurement, counted in doubles from the start of the clock."""
CLOCK_DOUBLES = len(Clock._fields_)
