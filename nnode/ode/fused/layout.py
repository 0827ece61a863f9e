"""The memory of a fused solve, as Python fills it in and the compiled code reads it."""

from typing import Annotated, Any

from nnode.compiler.backend.program import Program
from nnode.compiler.native.struct import Doubles, Ints, Reals, Struct, struct
from nnode.compiler.native.threads import Team
from nnode.ode.stepping.controller import Controller
from nnode.ode.stepping.rows import Row

STATE_INPUT, TIME_INPUT, FIRST_PATH_INPUT = range(3)
"""The order of the program's inputs. With an event, the time for that comes last."""


@struct
class PathArrays(Struct):
    """[stops, powers, rows, size], and the same for its gradient, or else null."""

    coefficients: Reals
    gradient: Reals
    powers: int
    size: int


@struct
class Snapshot(Struct):
    """The start of a segment of steps. The controller's rows and the state follow it in memory."""

    previous: int
    running: int
    trials: int


@struct
class Checkpoints(Struct):
    """What a tile's forward pass leaves for its reverse sweep."""

    snapshot: Annotated[Any, Snapshot]
    """Of the last segment. The first segment has none."""
    steps: int
    """In the last segment."""
    on_tape: int
    """Whether the tile's tape still holds the last segment."""


@struct
class Layout(Struct):
    """Arrays of states are [..., rows, size]. A pointer to a cotangent or a gradient may be null."""

    program: Annotated[Any, Program]
    controller: Annotated[Any, Controller]
    """Each tile starts from a copy."""
    team: Annotated[Any, Team]
    size: int
    input_count: int
    input_sizes: Ints
    path_count: int
    paths: Annotated[Any, PathArrays]
    guard_output: int
    """Which output of the program is 0 where none of its branches applies, or 0 if it has no guards."""
    in_lockstep: int
    """Whether all rows take the same steps, so that one row of the controller serves a whole tile."""
    group_count: int
    group_ends: Ints
    """The error of a row is that of the worst of these runs of its features."""
    # The method. See `Scheme.arrays`.
    term_bounds: Ints
    term_slots: Ints
    term_weights: Doubles
    residual_weights: Doubles
    diagonal: float
    solution_weight_sum: float
    error_weight_sum: float
    """Of the weights' magnitudes."""
    # The data.
    flat: Reals
    rtol: float
    atol: float
    tolerances: Reals
    """[2, rows, size] in place of those two, or null."""
    smallest_normal: float
    phase_limit: float
    y0: Reals
    impulses: Reals
    output_orders: int
    # The results.
    ys: Reals
    final: Reals
    rows: Annotated[Any, Row]
    step_profile: Doubles
    samples: Reals
    """For each input of the program and then its slope, [rows, its size]: each row's last evaluation."""
    missed_row: int
    """The first row for which no branch applied, or the number of rows. Its sample is where that happened."""
    exhausted: int
    """Whether the reverse sweep ran out of steps."""
    ys_cotangent: Reals
    final_cotangent: Reals
    y0_gradient: Reals
    impulse_gradient: Reals
    flat_gradient: Reals
    # The tape. Sizes are in reals, unless they say bytes.
    block: int
    """A tile's state, in whole vectors."""
    tape_for_each_tile: int
    """If not, each thread has one, and the reverse sweep takes all steps again."""
    capacity: int
    """The steps on a tape."""
    header_bytes: int
    tape_bytes: int
    tapes: int
    # What all tiles share, within the arena.
    weights: Reals
    real_weights: Reals
    """`term_weights` in the program's dtype."""
    varying_gradient: Reals
    chunk_gradients: Reals
    """[chunks, the program's `gradient_size`]"""
    checkpoints: Annotated[Any, Checkpoints]
