"""Keeps a row that is at rest from stepping over an input that the other rows' steps would have met.

A solver whose rows share their steps looks at each row whenever any row needs it. Here each row has its own
steps, and one at rest takes long ones. So if the field reads t, the controller notes how densely the moving
rows stepped, and where a resting row took much longer steps than that, the solve is repeated with their
times.
"""

import numpy as np

from nnode.ode.stepping.clock import BINS

_MOST_STEPS_SKIPPED = 1.5


def denser_sample_times(step_profile: np.ndarray | None, outputs: np.ndarray) -> np.ndarray | None:
    """The times [1, count] that resting rows must look at, or None if they have looked often enough.

    Args:
        step_profile: [2·BINS], as the controller left it, or None if it kept none.
        outputs: [1, count], the output times.
    """
    if step_profile is None:
        return None
    steps, longest_rest = step_profile[:BINS], step_profile[BINS:]
    if not longest_rest.dot(steps) or (longest_rest * steps).max() <= _MOST_STEPS_SKIPPED:
        return None
    counts = np.cumsum([0, *steps])
    edges = np.linspace(outputs[0, 0], outputs[0, -1], BINS + 1)
    return np.union1d(np.interp(np.arange(1, counts[-1]), counts, edges), outputs[0])[None]
