"""The memory of a fused solve, as Python fills it in and the compiled code reads it."""

from typing import Annotated, Any

from nnode.ode.clock import Clock
from nnode.ode.control import Control
from nnode.ode.native.struct import Doubles, Ints, Reals, Struct, struct


@struct
class Snapshot(Struct):
    """The start of a stretch of steps. The controller, the clocks, y and the first slope follow it."""

    previous: Annotated[Any, "self"]


@struct
class Trail(Struct):
    """What a tile's forward pass leaves for its reverse sweep."""

    snapshot: Annotated[Any, Snapshot]
    """Of the last stretch. The first stretch has none."""
    steps: int
    """In the last stretch."""
    held: int
    """Whether the tile's tape still holds the last stretch."""


@struct
class Layout(Struct):
    # The program. Counts and offsets are in reals.
    itemsize: int
    width: int
    """The reals in a vector."""
    lanes: int
    """The rows in a tile: `width`, or 1."""
    rows: int
    size: int
    channels: int
    block: int
    """The reals in a tile's state, in whole vectors."""
    program: Ints
    length: int
    routes: Ints
    frame: int
    statics: int
    time_at: int
    input_at: int
    slope_at: int
    level_at: int
    groups: Ints
    """Where each run of features ends."""
    group_count: int
    # Places in `flat`, which holds every tensor and number that the field used.
    weight_index: Ints
    weight_count: int
    static_index: Ints
    own_index: Ints
    """[row, register]: the static registers that differ from row to row."""
    own_at: Ints
    own_count: int
    gradient_index: Ints
    """For the cotangents of the static registers, and then of the weights."""
    gradient_count: int
    # The method.
    control: Annotated[Any, Control]
    scheme: Doubles
    terms: Ints
    # The data. Each name that ends in _bar is a cotangent, and may be null.
    flat: Reals
    rtol: Doubles
    atol: Doubles
    tolerance_stride: int
    y0: Reals
    levels: Reals
    slopes: Reals
    kicks: Reals
    ys: Reals
    final: Reals
    clocks: Annotated[Any, Clock]
    ys_bar: Reals
    final_bar: Reals
    flat_bar: Reals
    y0_bar: Reals
    levels_bar: Reals
    slopes_bar: Reals
    kicks_bar: Reals
    # The tape.
    taping: int
    keeping: int
    """Whether each tile has a tape. If not, each thread has one, and the reverse sweep repeats all steps."""
    capacity: int
    """The steps on a tape."""
    header_bytes: int
    record_bytes: int
    tapes: int
    # Carved from the arena.
    weights: Reals
    by_row: Reals
    by_stage: Reals
    """The scheme's weights, and their transpose."""
    rtols: Reals
    atols: Reals
    zeros: Reals
    own_bar: Reals
    sums: Reals
    """[chunk, gradient_count]"""
    trails: Annotated[Any, Trail]
